"""Audit and debias a network that the user has already trained.

forward_pass    calls any module on a batch, and reads its logits
loader_rows     the batches of a loader, and their labels
head_search     finds the last linear layer, and records its input
auditing        `tadet.audit_model`
refitting       `tadet.refit_head`
checkpoint_*    the same for a transformers or timm checkpoint
"""
