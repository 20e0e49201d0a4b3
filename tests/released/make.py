"""Record what a release stores and documents, for test_released.py to hold later ones to.

    python tests/released/make.py . tests/released/VERSION

Run it once, when the release's code and version number are final. Everything is made by the code in
the given checkout, from drawn faces, with toy networks in float32. It needs the extras `dev` and
`pretrained`. Before a release that stores something new, add a command here that stores it.
"""

import argparse
import ast
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from PIL import Image

COLUMNS = "--task Smiling --protected Male --data faces --cache cache --out stored --device cpu"
TOY = "--preset tiny --init start.pt --epochs 2 --finetune-epochs 2 --batch-size 16"
BACKBONE = "--model backbone --image-size 16 --batch-size 16"
TADET = "experiments.cli"  # The module behind `tadet`.
PRETRAINED = f"{TADET} --pretrained {BACKBONE}"
KINDS = "--data kinds.csv --images faces --task kind --protected site"
# These are trained and kept. Each is a module and its flags, which follow those of COLUMNS.
FINISHED = [
    f"train {TOY.replace('--epochs 2', '--epochs 40')} --method tadet",
    f"{TADET} {TOY} --method adversarial-mask",
    f"{TADET} {TOY} --method reductions --rounds 3",
    f"{PRETRAINED} --method odds",
    f"{PRETRAINED} {KINDS} --method groupdro",
]
DEBIAS = f"{TADET} debias --model backbone --image-size 16 --epochs 1"
FEATURES = f"{TADET} debias --data numbers.csv --task y --protected a --features u,v --epochs 1"
CLASSIFIER = f"{TADET} debias --classifier checkpoint"
INTERRUPTED = f"{TADET} {TOY} --method laftr"
CORE_BASELINE = "stored/Smiling-Male/baseline-seed0-1"  # Of the first finished run.
CORE_INTERRUPTED = f"train --preset tiny --init {CORE_BASELINE} --batch-size 16 --method odds"
# A pickle names its class's module, which differs between a checkout and the installed package.
PICKLE_PROGRAM = """
import pickle, sys
import numpy as np
import tadet

x = np.random.default_rng(0).normal(size=(400, 4)).round(3)
a = x[:, 0] > 0
y = (x[:, 1] + x[:, 2] + a > np.random.default_rng(1).normal(size=400)).astype(int)
model = tadet.FairClassifier(max_eo=0.1).fit(x, y, sensitive_features=a)
with open(sys.argv[1], "wb") as file:
    pickle.dump(model, file)
x = x[:10]
table = np.column_stack([x, model.predict(x), model.predict_proba(x), model.predict_risk(x)])
header = "x0,x1,x2,x3,predict,predict_proba_0,predict_proba_1,predict_risk_0,predict_risk_1"
np.savetxt("pickle-predictions.csv", table, "%.8g", ",", header=header, comments="")
"""


def list_members(node):
    """The public functions and fields that a page shows under a class."""
    members = {}
    for member in node.body:
        if isinstance(member, ast.FunctionDef):
            members[member.name] = format_parameters(member)
        elif isinstance(member, ast.AnnAssign):
            members[member.target.id] = None
        elif isinstance(member, ast.Assign):
            members[member.targets[0].id] = None
    return members


def format_parameters(node):
    """A function's parameters. One with a default ends in =, and those after * go by name."""
    names = [argument.arg for argument in node.args.args if argument.arg != "cls"]
    required = len(names) - len(node.args.defaults)
    words = [name + "=" * (index >= required) for index, name in enumerate(names)]
    keyword_pairs = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    keywords = [argument.arg + "=" * (default is not None) for argument, default in keyword_pairs]
    return " ".join([*words, "*", *keywords] if keywords else words)


def read_documented_api(docs):
    """The names that python.md shows, and the flags that commands.md does."""
    names = {}
    page = (docs / "python.md").read_text("utf-8")
    for module, code in re.findall(r"^### (\S+)\.\w+\n\n```python\n(.*?)```", page, re.M | re.S):
        for node in ast.parse(code).body:
            if isinstance(node, ast.FunctionDef):
                names[f"{module}:{node.name}"] = format_parameters(node)
                continue
            names[f"{module}:{node.name}"] = None
            names |= {
                f"{module}:{node.name}.{name}": parameter_list
                for name, parameter_list in list_members(node).items()
            }
    flags = {}
    page = (docs / "commands.md").read_text("utf-8")
    for command, section in re.findall(r"^## tadet (\w+)\n(.*?)(?=^## )", page, re.M | re.S):
        flag_text = " ".join(re.findall(r"^- (.*?): ", section, re.M))
        flags[command] = " ".join(sorted(set(re.findall(r"`(--[\w-]+)", flag_text))))
    return {"names": names, "flags": flags}


def run_command(command):
    """Run a command, and return the directory that it adds for its method."""
    program, *flags = shlex.split(command)
    columns = COLUMNS.split()
    defaults = dict(zip(columns[::2], columns[1::2], strict=True))
    flags += [f"{flag}={value}" for flag, value in defaults.items() if flag not in flags]
    before = set(Path().glob("stored/*/*"))
    if importlib.import_module(program).main(flags) not in (0, 130):  # 130 is an interruption.
        raise SystemExit(f"This failed: {command}")
    added = set(Path().glob("stored/*/*")) - before
    (directory,) = [path for path in added if not path.name.startswith("baseline-")]
    return directory


def write_kinds():
    """A table of the same faces with three classes and three groups, some of them unknown."""
    rows = ["file,kind,site,split"]
    for i in range(96):
        kind = ("ash", "elm", "oak")[i % 3]
        site = "unknown" if i < 3 else ("north", "south", "west")[i // 3 % 3]
        rows.append(f"{i + 1:06}.jpg,{kind},{site},{(i >= 48) + (i >= 72)}")
    Path("kinds.csv").write_text("\n".join(rows) + "\n")


def write_numbers():
    """A table of two features, of which one is a time in seconds."""
    noise = torch.randn(200, 2, generator=torch.Generator().manual_seed(0)).tolist()
    rows = ["case_id,y,a,u,v"]
    for i, (u, v) in enumerate(noise):
        rows.append(f"c{i},{i % 2},{i // 2 % 2},{u + 3 * (i % 2):.3f},{1.7e9 + 100 * v:.1f}")
    Path("numbers.csv").write_text("\n".join(rows) + "\n")


def write_inputs():
    import transformers
    from tiny_classifiers import save_classifier

    import data
    import tadet

    data.draw_faces("drawn", count=96, seed=1)
    for path in Path("drawn").rglob("*.jpg"):
        Image.open(path).reduce(5).save(path)
    Path("faces").mkdir()
    shutil.make_archive("faces/img_align_celeba", "zip", "drawn", "img_align_celeba")
    for text in Path("drawn").glob("*.txt"):
        shutil.copy(text, "faces")
    shutil.rmtree("drawn")
    write_kinds()
    write_numbers()
    torch.manual_seed(0)
    tadet.save(tadet.ViT(image_size=8, patch=4, width=8, layers=2, heads=2, mlp=8), "start.pt")
    shape = dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, mlp_ratio=1)
    config = transformers.Dinov2Config(**shape, patch_size=8, image_size=16)
    transformers.Dinov2Model(config).save_pretrained("backbone")
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    Path("backbone/preprocessor_config.json").write_text(json.dumps(pixels))
    save_classifier("transformers", "checkpoint", ["no", "yes"])


def write_runs():
    import train

    train.select_dtype = lambda device: torch.float32
    directories = {command: run_command(command) for command in [*FINISHED, INTERRUPTED]}
    # The interrupted run is first finished, to record where continuing it must lead.
    shutil.move(directories[INTERRUPTED] / "predictions.csv", "uninterrupted.csv")
    shutil.rmtree(directories[INTERRUPTED])
    first_epoch_only = ["", KeyboardInterrupt]
    with mock.patch("train.describe_epoch", side_effect=first_epoch_only):
        run_command(INTERRUPTED)
    return {command: directory.as_posix() for command, directory in directories.items()}


def interrupt_the_core():
    """Return the directory of a run of train.py that stopped in its second epoch."""
    finished = run_command(CORE_INTERRUPTED)
    shutil.move(finished / "predictions.csv", "core-uninterrupted.csv")
    shutil.rmtree(finished)
    with mock.patch("train.describe_epoch", side_effect=["", KeyboardInterrupt]):
        return run_command(CORE_INTERRUPTED).as_posix()


def write_pickles(checkout):
    """Pickle one `FairClassifier` from `checkout`, and again from its installed package."""
    with tempfile.TemporaryDirectory() as site:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", site, checkout], check=True)
        for name, path in {"checkout.pkl": checkout, "installed.pkl": site}.items():
            environment = os.environ | {"PYTHONPATH": str(path)}
            subprocess.run(
                [sys.executable, "-c", PICKLE_PROGRAM, name], env=environment, check=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("output_directory", type=Path)
    args = parser.parse_args()
    sys.path[:0] = [str(args.checkout), str(args.checkout / "tests")]
    args.output_directory.mkdir()
    os.chdir(args.output_directory)
    Path("documented.json").write_text(
        json.dumps(read_documented_api(args.checkout / "docs"), indent=1)
    )
    write_inputs()
    commands = dict(columns=COLUMNS, finished=FINISHED, interrupted=INTERRUPTED)
    commands["folders"] = write_runs()
    commands["debiased"] = {DEBIAS: run_command(DEBIAS).as_posix()}
    commands["of_features"] = run_command(FEATURES).as_posix()
    commands["refitted"] = run_command(CLASSIFIER).as_posix()
    commands["core_interrupted"] = interrupt_the_core()
    Path("commands.json").write_text(json.dumps(commands, indent=1))
    write_pickles(args.checkout)
    shutil.rmtree("cache")
    for pattern in ("*.lock", "*.png", "*.html"):
        for leftover in list(Path().rglob(pattern)):
            leftover.unlink()


if __name__ == "__main__":
    main()
