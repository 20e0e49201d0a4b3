"""Checks that the weights which docs/existing-model.md saves load into the original network."""

import torch


def verify(example):
    model, result = example.namespace["model"], example.namespace["result"]
    model.load_state_dict(torch.load("refitted.pt"))
    images = example.namespace["images"]
    assert model.eval()(images).equal(result.model.eval()(images))
