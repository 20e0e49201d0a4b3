import json
from pathlib import Path
from typing import NamedTuple

import pytest

from experiments.commands import audit as audit_command


class AuditCommandResult(NamedTuple):
    status: int
    record: dict | None  # The content of the --json file.
    output: str

    def get_metric(self, key, model_index=0):
        assert self.status != 1, self.output
        return self.record["models"][model_index][key]

    def get_recall(self, model_index=0):
        return self.get_metric("recall", model_index)

    def get_error(self):
        assert self.status == 1 and self.output.count("error: ") == 1
        return self.output


@pytest.fixture
def run_audit(tmp_path, capsys, caplog, monkeypatch):
    """Return a function that runs `tadet audit` in a temporary directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(flags, *model_texts, **named_texts):
        """Write `model_texts` as 0.csv, 1.csv and `named_texts` as NAME.csv, and audit them."""
        model_files = {f"{index}.csv": text for index, text in enumerate(model_texts)}
        named_files = {f"{name}.csv": text for name, text in named_texts.items()}
        for path, text in (model_files | named_files).items():
            Path(path).write_bytes(text.encode())
        caplog.clear()
        status = audit_command.main([*model_files, "--json", "out.json", *flags.split()])
        captured = capsys.readouterr()
        record = None if status == 1 else json.loads(Path("out.json").read_text())
        return AuditCommandResult(status, record, captured.out + captured.err + caplog.text)

    return run_command
