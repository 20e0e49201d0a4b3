"""The capabilities of the core's methods, and of users' subclasses."""

import pytest

import tadet
from experiments.methods import Method, queries
from experiments.methods.base import ALL_OUTPUTS, get_capabilities, get_required_outputs


@pytest.mark.parametrize("method_class", tadet.METHODS.values())
def test_a_subclass_inherits_every_capability_except_reads(method_class):
    parent = get_capabilities(method_class)
    child = get_capabilities(type("Child", (method_class,), {}))
    assert vars(child) == vars(parent) | {"reads": ALL_OUTPUTS}


def test_a_subclass_overrides_the_capabilities_of_a_core_method():
    class Child(tadet.MMD):
        changes_features = False
        reads = ("logits",)

    assert get_capabilities(tadet.MMD).changes_features
    assert not get_capabilities(Child).changes_features
    assert get_required_outputs(Child, {}) == {"logits"}


def test_with_two_base_classes_the_first_has_priority():
    core_first = get_capabilities(type("CoreFirst", (tadet.Tadet, Method), {}))
    toolkit_first = get_capabilities(type("ToolkitFirst", (Method, tadet.Tadet), {}))
    assert core_first.changes_features and core_first.inspect is queries.compare_queries
    assert not toolkit_first.changes_features and toolkit_first.inspect is Method.inspect


def test_the_adversarys_input_is_a_required_output():
    outputs = get_required_outputs(tadet.DANN, {"adversary_input": "class-query"})
    assert outputs == {"logits", "features", "class query"}
