"""Run all that needs a GPU, in under eight minutes and with no network, and write one report."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys

import torch

from benchmarks.networks.tasks import ROOT
from benchmarks.reporting import arguments

#: Each part's limit in seconds, and what follows ``python -m``.
PARTS = {
    "CUDA tests, and graphs against plain steps": (
        270,
        ["pytest", "--cuda", "-q", "-rP", "--tb=short", "tests/networks/test_cuda.py"],
    ),
    "Step times": (180, ["benchmarks.networks.overhead", "--device", "cuda"]),
}


def outcome(seconds: int, words: list[str]) -> tuple[bool, str]:
    try:
        done = subprocess.run(
            [sys.executable, "-m", *words],
            cwd=ROOT,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as late:
        return False, f"{(late.stdout or b'').decode(errors='replace')}\nStopped after {seconds} s."
    return done.returncode == 0, done.stdout.decode(errors="replace")


def commit() -> str:
    if not shutil.which("git"):
        return "unknown"
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def main(argv: list[str] | None = None) -> None:
    path = arguments(__doc__).parse_args(argv).out / "gpu-check.md"
    if not torch.cuda.is_available():
        sys.exit("This check needs a GPU, and torch finds no CUDA here.")
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}, commit {commit()}"
    sections, failed = [f"# {torch.cuda.get_device_name()}, {versions}"], []
    path.parent.mkdir(parents=True, exist_ok=True)
    for title, part in PARTS.items():
        passed, output = outcome(*part)
        failed += [] if passed else [title]
        sections.append(f"## {title}: {'passed' if passed else 'FAILED'}\n\n```\n{output}\n```")
        path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(f"Wrote {path}.")
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
