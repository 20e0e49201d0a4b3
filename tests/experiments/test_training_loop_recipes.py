"""The recipes of docs/training-loop.md, run as they are printed there."""

import copy
import os
import re
import sys
from datetime import timedelta

import pytest
import torch
from support import PROCESSES, ROOT
from tiny_classifiers import TIMM_ARGUMENTS, save_transformers_classifier
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import tadet

ROW_COUNT = 128
Y = torch.arange(ROW_COUNT) % 2
A = torch.arange(ROW_COUNT) // 2 % 2
IMAGES = torch.randn(ROW_COUNT, 3, 32, 32, generator=torch.Generator().manual_seed(0))
DATASET = TensorDataset(IMAGES, Y, A)
PROCESS_COUNT = 2

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Advice on data loaders.


def run_recipe(heading, **variables):
    """Execute the first Python block after `heading`, and return its variables."""
    section = (ROOT / "docs/training-loop.md").read_text("utf-8").partition(f"# {heading}\n")[2]
    namespace = dict(y_train=Y, a_train=A, train_loader=DataLoader(DATASET, 32), **variables)
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], namespace)
    return namespace


def build_linear_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(12, 2))


def test_plain_loop_trains_the_model():
    namespace = run_recipe("Debiasing in your own training loop", model=build_linear_network())
    assert not namespace["model"][2].weight.equal(build_linear_network()[2].weight)
    assert list(namespace["criterion"].terms) == ["task", "odds"]


def test_trainer_averages_accumulated_losses_and_saves_the_state(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    auto_class = transformers.AutoModelForImageClassification
    network = auto_class.from_pretrained(save_transformers_classifier(tmp_path / "start", 2))
    rows = [dict(pixel_values=x, labels=int(y), group=int(a)) for x, y, a in DATASET]
    losses = []

    def record_loss(module, _, loss):
        if type(module).__name__ == "MethodLoss":
            losses.append(loss.item())

    with nn.modules.module.register_module_forward_hook(record_loss):
        variables = dict(network=network, train_dataset=rows, validation_dataset=rows)
        namespace = run_recipe("Hugging Face Trainer", **variables)
    trainer, criterion = namespace["trainer"], namespace["criterion"]
    assert len(losses) == 2 * trainer.state.global_step
    train_loss = trainer.state.log_history[-1]["train_loss"]
    assert train_loss == pytest.approx(sum(losses) / len(losses), rel=1e-3)

    state = copy.deepcopy(criterion.state_dict())
    assert trainer.evaluate()["eval_loss"] > 0
    (checkpoint,) = tmp_path.glob("output/checkpoint-*/model.safetensors")
    saved_q = pytest.importorskip("safetensors.torch").load_file(checkpoint)["criterion.method.q"]
    assert saved_q.std() > 0
    torch.testing.assert_close(saved_q, state["method.q"].cpu())
    torch.testing.assert_close(criterion.state_dict(), state)
    saved_weights = auto_class.from_pretrained("debiased").state_dict()
    torch.testing.assert_close(saved_weights, network.cpu().state_dict())


def test_lightning_trains_the_adversary_faster_than_the_network(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    timm = pytest.importorskip("timm")
    monkeypatch.chdir(tmp_path)
    network = timm.create_model("vit_tiny_patch16_224", num_classes=2, **TIMM_ARGUMENTS)
    namespace = run_recipe("Lightning", network=network)
    trainer, criterion = namespace["trainer"], namespace["criterion"]
    (optimizer,) = trainer.optimizers
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([1e-4, 1e-3])
    for parameter in [*criterion.parameters(), network.head.weight]:
        assert optimizer.state[parameter]["exp_avg"].any()
    assert trainer.callback_metrics.keys() == {"task", "adversary"}


def run_worker(rank, directory):
    """Run the distributed recipe, then a step in which rank 1 has no row of known group."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = distributed.FileStore(str(directory / "store"), PROCESS_COUNT)
    timeout = timedelta(seconds=120)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=PROCESS_COUNT, timeout=timeout
    )
    train = run_recipe("DistributedDataParallel with gradient accumulation")["train"]
    model = train(build_linear_network(), DATASET, Y, A, "cpu")

    a = torch.where(torch.arange(ROW_COUNT) < ROW_COUNT // 2, A, -1)
    adversarial = DistributedDataParallel(tadet.make_loss("laftr", Y, a, feature_size=2))
    rows = torch.arange(ROW_COUNT).chunk(PROCESS_COUNT)[rank]
    features = torch.randn(len(rows), 2, requires_grad=True)
    adversarial(features, Y[rows], a[rows], features).backward()
    gradients = [parameter.grad for parameter in adversarial.parameters()]
    torch.save([model.state_dict(), gradients], directory / f"{rank}.pt")
    distributed.destroy_process_group()


def simulate_distributed_recipe():
    """Return the recipe's weights and q, from a loop over the processes' batches."""
    network = build_linear_network()
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4)
    samplers = [DistributedSampler(DATASET, PROCESS_COUNT, rank) for rank in range(PROCESS_COUNT)]
    log_q = torch.zeros(4)
    for epoch in range(3):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        for batches in zip(*(DataLoader(DATASET, 32, sampler=s) for s in samplers), strict=True):
            updates = []
            for images, y, a in batches:
                losses = nn.functional.cross_entropy(network(images), y, reduction="none")
                cell_losses = torch.stack([losses[2 * y + a == cell].mean() for cell in range(4)])
                updates.append(0.01 * cell_losses.detach())
                ((log_q + updates[-1]).softmax(dim=0) @ cell_losses / 4).backward()
            log_q += sum(updates) / PROCESS_COUNT
        optimizer.step()  # An epoch has two batches in each process, which make one step.
        optimizer.zero_grad()
    return network[2].weight.detach(), log_q.softmax(dim=0).view(2, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="binds gloo to Linux's loopback interface")
def test_distributed_processes_agree_with_a_single_process_loop(tmp_path):
    workers = [
        PROCESSES.Process(target=run_worker, args=(rank, tmp_path)) for rank in range(PROCESS_COUNT)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(PROCESS_COUNT))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    state, gradients = first
    assert gradients[-1].any()
    expected_weight, expected_q = simulate_distributed_recipe()
    torch.testing.assert_close(state["network.2.weight"], expected_weight, rtol=0, atol=1e-6)
    torch.testing.assert_close(state["criterion.method.q"], expected_q, rtol=0, atol=1e-6)
