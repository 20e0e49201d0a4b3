"""Check that the tests can fail: python scripts/mutations.py [FUNCTION ...]

In each loss and metric in turn, this flips a sign, swaps y and a, or drops a term or a factor, and
runs the quick tests that call that function. It lists every mutant that survives them.
"""

import ast
import copy
import inspect
import pkgutil
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

TARGETS = {
    "tadet": """attention Outputs.score marginalize_groups probabilities bce cross_entropy
        reverse_gradient Adversary.forward cell_means pair_gaps query_loss alignment_loss tadet_loss
        compute_masked_mean standardise Method.example_losses Method.loss
        Adversarial.get_reversal_weight Adversarial.outperforms_prior Adversarial.predict_group
        Adversarial.forward Tadet.forward mmd_loss MMD.forward ramp laftr_loss LAFTR.forward
        DomainIndependent.example_losses cell_weights
        GroupDRO.forward DomainDiscriminative.build DomainDiscriminative.example_losses odds_penalty
        Odds.forward Beutel.forward project_away Zhang.forward confusion_loss Confusion.forward
        end_terms EnD.forward""",
    "metrics": """compute_cell_recalls compute_gap nanmean compute_binary_metrics
        compute_general_metrics compute_metrics equalized_odds balanced_accuracy_difference
        balanced_accuracy accuracy weighted_average_precision make_estimate intervals
        collapse_insignificant_gaps sample_prior_counts sample_bootstrap compute_estimates
        compute_change_estimates paired_difference""",
    "experiments.stats.point_estimates": """compute_confusion_counts compute_count_metrics auc
        calibration_error probabilities compute_score_metrics summarize""",
    "experiments.stats.leakage": """model_leakage dataset_leakage compute_macro_f1 compute_leakage
        bias_amplification count_amplification changed_by_group""",
    "experiments.stats.bootstrap": """recall_intervals noise_floor compute_noise_floor
        estimate_cell_recalls distribute_unknown_group compute_t_margin change_over_seeds""",
    "experiments.methods.queries": "query_spread",
    "experiments.methods.adversarial_mask": "AdversarialMask.forward",
    "experiments.methods.dbvae": "compute_sampling_probabilities compute_vae_losses DBVAE.forward",
    "experiments.methods.jtt": "compute_default_upweight compute_example_weights",
    "experiments.methods.repair": "compute_loss_and_entropy compute_bias",
    "experiments.methods.reductions": """Lagrangian.compute_error Lagrangian.compute_violations
        Lagrangian.compute_signed_weights compute_multipliers""",
    "experiments.analysis.activation_maps": """CellMaps.compute_distance CellMaps.compute_spread
        CellMaps.compute_relative_distance""",
    "experiments.language.embeddings.methods": "remove_subspace equalize_set compute_soft_loss",
    "experiments.language.embeddings.metrics": """compute_direct_bias compute_mac_terms
        compute_cosine_spreads compute_cluster_agreement compute_neighbor_bias compute_weat""",
    "experiments.language.embeddings.autoencoder": """compute_direction_loss
        Autoencoder.compute_direction Autoencoder.compute_loss""",
    "experiments.language.corsair": """counterfactual compute_divergence_from_uniform
        compute_label_bias""",
}
# The tests of each module or package, as patterns under tests/.
TESTS = {
    "tadet": "core/test_tadet.py core/test_methods.py core/test_groups.py core/test_tadet_loss.py",
    "metrics": "core/test_metrics.py core/test_intervals.py experiments/stats/test_*.py",
    "experiments.methods": "experiments/methods/test_*.py",
    "experiments.analysis": "experiments/analysis/test_*.py",
    "experiments.stats": "experiments/stats/test_*.py",
    "experiments.language": "experiments/language/test_*.py",
}
SWAPS = {"y": "a", "a": "y", "y_true": "group", "group": "y_true", "n_y": "n_a", "n_a": "n_y"}
# Mutants that do not change the result, and why.
EQUIVALENT_MUTANTS = {
    "alignment_loss: y  ->  a": "zeros_like",
    "project_away: torch.linalg.vector_norm(adversary) + 1e-20  ->  "
    "torch.linalg.vector_norm(adversary) - 1e-20": "a guard against 0/0",
    "weighted_average_precision: return math.nan  ->  return -math.nan": "NaN has no sign",
    "model_leakage: return math.nan  ->  return -math.nan": "NaN has no sign",
    "count_amplification: return math.nan  ->  return -math.nan": "NaN has no sign",
    "compute_t_margin: return 0.0  ->  return -0.0": "zero has no sign",
    "accuracy: group=np.zeros_like(y_true)  ->  group=-np.zeros_like(y_true)": "zero has no sign",
    "compute_estimates: float(observed['accuracy']) + sign * margin  ->  "
    "float(observed['accuracy']) - sign * margin": "sign takes both values",
    "sample_bootstrap: 1 + is_correct @ rng.random(len(models))  ->  "
    "1 - is_correct @ rng.random(len(models))": "another hash",
    "compute_leakage: group  ->  y_true": "the confusion counts are summed over the groups",
    "compute_bias: w / w.mean()  ->  w": "without a penalty, the weights' scale has no effect",
    "compute_weat: s[:n].sum() + 1e-12  ->  s[:n].sum()": "a guard against rounding",
    "end_terms: pairs * (y[:, None] == y)  ->  y[:, None] == y": "each pair twice, in a mean",
}


def generate_mutations(node: ast.AST, names: Sequence[str]) -> Iterator[ast.AST]:
    """Yield the mutations of the expression `node`, in a function with the variables `names`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        opposite = ast.Sub() if isinstance(node.op, ast.Add) else ast.Add()
        yield ast.BinOp(node.left, opposite, node.right)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub | ast.Mult | ast.Div):
        yield from (node.left, node.right)
    match node:
        case ast.UnaryOp(ast.USub(), operand) if not isinstance(operand, ast.Constant):
            yield operand
        case ast.Name(name, ast.Load()) if SWAPS.get(name) in names:
            yield ast.Name(SWAPS[name], ast.Load())
        case ast.Attribute(owner, "y" | "a"):
            yield ast.Attribute(owner, SWAPS[node.attr], ast.Load())
        case ast.Call(ast.Name("abs") | ast.Attribute(attr="abs"), [value]):
            yield value
        case ast.Call(ast.Attribute(value, "abs"), []):
            yield value
        case ast.Return(ast.expr() as value) if not isinstance(value, ast.Tuple | ast.Dict):
            yield ast.Return(ast.UnaryOp(ast.USub(), value))
        case ast.keyword(argument, ast.Call() | ast.BinOp() | ast.Name()):
            yield ast.keyword(argument, ast.UnaryOp(ast.USub(), node.value))


def walk_values(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and its descendants, except in a length or shape, where y equals a."""
    yield node
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "len":
        return
    if isinstance(node, ast.Attribute) and node.attr == "shape":
        return
    for child in ast.iter_child_nodes(node):
        yield from walk_values(child)


def compile_function(definition: ast.FunctionDef, original: CodeType) -> CodeType:
    """Compile the function `definition` inside a class, so that `super()` is valid."""
    module: Any = ast.parse("class Holder: pass")
    module.body[0].body = [definition]
    code = compile(ast.fix_missing_locations(module), original.co_filename, "exec")
    for name in ("Holder", original.co_name):
        code = next(part for part in code.co_consts if getattr(part, "co_name", "") == name)
    return code


def generate_mutants(function: FunctionType) -> Iterator[tuple[str, CodeType]]:
    """Yield the description and the code of each mutant of `function`."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list = []
    code = function.__code__
    for node in (node for statement in definition.body for node in walk_values(statement)):
        for mutation in generate_mutations(node, code.co_varnames + code.co_cellvars):
            mutated_definition = copy.deepcopy(definition, {id(node): copy.deepcopy(mutation)})
            yield (
                f"{ast.unparse(node)}  ->  {ast.unparse(mutation)}",
                compile_function(mutated_definition, code),
            )


def does_test_fail(test: pytest.Function) -> bool:
    return any(report.failed for report in runtestprotocol(test, log=False))


def trace_called_code(test: pytest.Function) -> set[CodeType]:
    """Return the code object of each function that `test` calls."""
    called_code = set()
    sys.settrace(lambda frame, *_: called_code.add(frame.f_code))
    has_failed = does_test_fail(test)
    sys.settrace(None)
    if has_failed:
        pytest.exit(f"{test.nodeid} fails without any mutation.")
    return called_code


def map_code_to_tests(tests: list[pytest.Function]) -> dict[CodeType, list[pytest.Function]]:
    """Map each code object to the tests that call it, fastest first."""
    tests_by_code = defaultdict(list)
    seconds = {}
    for test in tests:
        start = time.perf_counter()
        for code in trace_called_code(test):
            tests_by_code[code].append(test)
        seconds[test] = time.perf_counter() - start
    for calling_tests in tests_by_code.values():
        calling_tests.sort(key=lambda test: seconds[test])
    return tests_by_code


def resolve_functions(selected_names: list[str]) -> Iterator[tuple[str, FunctionType]]:
    for module, names in TARGETS.items():
        for name in (
            name for name in names.split() if name in selected_names or not selected_names
        ):
            definition = pkgutil.resolve_name(f"{module}:{name}")
            yield name, inspect.unwrap(getattr(definition, "fget", definition))


def pytest_runtestloop(session: Any) -> bool:
    slow_fixtures = {"faces", "shared", "tmp_path"}
    tests_by_code = map_code_to_tests(
        [test for test in session.items if not slow_fixtures & set(test.fixturenames)]
    )
    mutant_count = equivalent_count = 0
    for name, function in resolve_functions(sys.argv[1:]):
        original = function.__code__
        for description, code in list(generate_mutants(function)):
            function.__code__ = code
            mutant_count += 1
            if any(map(does_test_fail, tests_by_code[original])):
                continue
            if f"{name}: {description}" in EQUIVALENT_MUTANTS:
                equivalent_count += 1
            else:
                print(f"SURVIVED  {name}: {description}", flush=True)
                session.testsfailed += 1
        function.__code__ = original
    print(f"{mutant_count} mutants: {equivalent_count} equivalent, {session.testsfailed} survived.")
    return True


def find_test_files(selected_names: list[str]) -> Iterator[str]:
    """Yield the test files for the functions `selected_names`, or all if it is empty."""
    modules = [
        module for module, names in TARGETS.items() if set(selected_names) & set(names.split())
    ]
    for package, patterns in TESTS.items():
        if not selected_names or any(module.startswith(package) for module in modules):
            for pattern in patterns.split():
                yield from map(str, (ROOT / "tests").glob(pattern))


if __name__ == "__main__":
    target_names = " ".join(TARGETS.values()).split()
    if not set(sys.argv[1:]) <= set(target_names):
        sys.exit(f"error: The functions are {', '.join(target_names)}.")
    files = sorted(find_test_files(sys.argv[1:]))
    sys.exit(pytest.main(["-qq", "--tb=no", "-W", "ignore", *files], [sys.modules[__name__]]))
