"""Prints the tables of time and memory. Run it on a machine that does nothing else."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import generated
from workloads import WORKLOADS

Rows = Iterator[list[str]]
PEERS = ["ONNX Runtime", "OpenVINO, float32", "OpenVINO, default"]


class Bench:
    def __init__(self, models: Path, relay_python: str, scratch: Path) -> None:
        self.folders = sorted(path.parent for path in models.glob("*/bf16.onnx"))
        self.pythons = {"Relax": sys.executable, "Relay": relay_python}
        self.models_folder, self.scratch = models, scratch

    def measure(self, name: str, *arguments: Any, ir: str = "Relax") -> dict[str, Any]:
        threads = os.environ.get("TVM_NUM_THREADS") or str(os.cpu_count())
        script, text = Path(__file__).with_name("measure.py"), json.dumps(arguments, default=str)
        settings = os.environ | {"TVM_NUM_THREADS": threads, "TOPHUB_LOCATION": "NONE"}
        command = [self.pythons[ir], str(script), name, text]
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
        if done.returncode:
            raise ChildProcessError(f"{name} {text} failed on {ir}:\n{done.stderr[-2000:]}")
        return json.loads(done.stdout.splitlines()[-1])

    def _in_turns(self, names: Iterable[str], peers: list[str]) -> Rows:
        """Times over the first peer's in the same process, with errors. Peers run beside Relax."""
        yield ["Work", f"{peers[0]}, ms", *peers[1:], *self.pythons, "Compile, s"]
        for name in names:
            found = [
                self.measure("turns", name, self.models_folder, self.scratch, own, ir=ir)
                for ir, own in zip(self.pythons, (peers, peers[:1]))
            ]
            engines = [*((found[0], peer) for peer in peers[1:]), *((f, "ours") for f in found)]
            builds = " and ".join(f"{figures['build']:.0f}" for figures in found)
            yield [
                name,
                f"{found[0]['seconds'][peers[0]] * 1e3:.3g}",
                *(f"{f['ratios'][key]:.2f} ({f['errors'][key]:.0e})" for f, key in engines),
                builds,
            ]

    def models(self) -> Rows:
        names = sorted(path.parent.name for path in self.models_folder.glob("*/fp32.onnx"))
        return self._in_turns(names, PEERS)

    def workloads(self) -> Rows:
        return self._in_turns(WORKLOADS, PEERS)

    def stock(self) -> Rows:
        yield ["MiniLM", *self.pythons]
        peers = ["ONNX Runtime", "stock TVM"]
        found = (
            self.measure("turns", "minilm", self.models_folder, self.scratch, peers, ir=ir)
            for ir in self.pythons
        )
        yield [
            "Stock TVM's time over ours",
            *(f"{f['ratios']['stock TVM'] / f['ratios']['ours']:.1f}" for f in found),
        ]

    def symbolic(self) -> Rows:
        path = generated.transformer(self.scratch / "small.onnx", layers=6, width=384, heads=12)
        shapes = [(1, 7, 384), (1, 32, 384), (1, 128, 384), (4, 77, 384)]
        yield ["Symbolic over static", *(f"{batch} x {length}" for batch, length, _ in shapes)]
        for ir in self.pythons:
            yield [
                ir,
                *(f"{r:.2f}" for r in self.measure("symbolic", path, shapes, ir=ir)["ratios"]),
            ]

    def parameters(self) -> Rows:
        path = generated.transformer(self.scratch / "wide.onnx", layers=4, width=768, heads=12)
        shapes = [(1, 1, 768), (1, 32, 768), (1, 128, 768)]
        yield ["Parameters over constants", *(f"{length} tokens" for _, length, _ in shapes)]
        for ir in self.pythons:
            ratios = self.measure("parameters", path, shapes, ir=ir)["ratios"]
            yield [ir, *(f"{ratio:.2f}" for ratio in ratios)]

    def linearity(self) -> Rows:
        sizes, width = (600, 6_000), 16
        graphs = {
            "transformer": lambda path, nodes: generated.transformer(
                path, nodes // generated.OPS_PER_LAYER, width, heads=2, dtype="float32"
            ),
            "chain": lambda path, nodes: generated.chain(path, nodes, width),
        }
        routes = {
            "Relax": ("Relax", False),
            "Relay": ("Relay", False),
            "`to_onnx`": ("Relax", True),
        }
        yield ["Graph", "Stage", *(f"{size:,} nodes, s" for size in sizes), "Ratio"]
        for graph, write in graphs.items():
            paths = [write(self.scratch / f"{graph}{size}.onnx", size) for size in sizes]
            for route, (ir, is_to_onnx) in routes.items():
                found = self.measure("growth", *paths, (1, 8, width), is_to_onnx, ir=ir)
                for stage, (few, many) in found.items():
                    yield [
                        graph,
                        f"{route}: {stage}",
                        f"{few:.2f}",
                        f"{many:.2f}",
                        f"{many / few:.1f}",
                    ]

    def passes(self) -> Rows:
        yield [
            "Model",
            *(f"{ir}: {part}, s" for ir in self.pythons for part in ("passes", "build")),
        ]
        for folder in self.folders:
            path = folder / "bf16.onnx"
            found = [self.measure("stages", path, ir=ir) for ir in self.pythons]
            yield [folder.name, *(f"{f[part]:.1f}" for f in found for part in ("passes", "build"))]

    @functools.cached_property
    def large_model(self) -> tuple[Path, int]:
        path = generated.transformer(self.scratch / "large.onnx", layers=25, width=2048, heads=16)
        return path, path.with_suffix(".data").stat().st_size

    def lazy(self) -> Rows:
        path, size = self.large_model
        yield [f"{size / 1e9:.1f} GB of lazy weights", "Passes, s", "Memory, GB", "Of the file"]
        for ir in self.pythons:
            found = self.measure("lazy", path, (1, 8, 2048), ir=ir)
            memory, seconds = found["memory"], found["seconds"]
            yield [ir, f"{seconds:.0f}", f"{memory / 1e9:.2f}", f"{memory / size:.0%}"]

    def large(self) -> Rows:
        path, size = self.large_model
        yield [f"A {size / 1e9:.1f} GB model", "Time, s", "Memory, GB", "Of the file"]
        for ir in self.pythons:
            found = self.measure("large", path, (1, 8, 2048), ir=ir)
            memory, build = found["memory"], found["build"]
            yield [ir, f"{build:.0f}", f"{memory / 1e9:.1f}", f"{memory / size:.1f}x"]
        found = self.measure("conversion", path, self.scratch / "converted.onnx")
        memory, seconds = found["memory"], found["seconds"]
        yield ["`to_onnx`", f"{seconds:.0f}", f"{memory / 1e9:.1f}", f"{memory / size:.1f}x"]

    def converting(self) -> Rows:
        yield ["Model", "`to_onnx`, s", "`compile`, s"]
        for folder in self.folders:
            path = folder / "bf16.onnx"
            converted = self.measure("conversion", path, self.scratch / "converted.onnx")
            found = converted, self.measure("compilation", path)
            yield [folder.name, *(f"{figures['seconds']:.1f}" for figures in found)]


TABLES = (
    "models",
    "workloads",
    "stock",
    "symbolic",
    "parameters",
    "linearity",
    "passes",
    "converting",
    "large",
    "lazy",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder that export.py filled")
    parser.add_argument("--relay-python", required=True, help="a Python that has TVM 0.19")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.models, options.relay_python, Path(scratch))
        for table in options.tables:
            header = next(rows := getattr(bench, table)())
            print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
            for row in rows:
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
