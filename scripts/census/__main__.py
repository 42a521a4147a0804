"""The command behind `make census`."""

import argparse
import json
import random
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from census.packages import Package, Tree, read_list
from census.report import report
from census.trial import NO_LINK, NO_START, REFUSED, WRONG, Bench, Result, examine

FAILURES = (NO_LINK, NO_START, WRONG, REFUSED)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="census", description=sys.modules["census"].__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="PACKAGE",
        help="a name or a .deb; the default is the whole list",
    )
    parser.add_argument(
        "--work", type=Path, default=Path("build/census"), help="keeps the packages and the results"
    )
    parser.add_argument(
        "--sample", type=int, metavar="N", help="take N packages of the list, the same each time"
    )
    parser.add_argument(
        "--again", choices=["failures", "all"], help="try these again, though they have a result"
    )
    parser.add_argument(
        "--report", action="store_true", help="try nothing, and report on what has been tried"
    )
    return parser.parse_args()


def chosen(names: list[str], sample: int | None) -> list[Package]:
    listed = {it.source: it for it in read_list(Path(__file__).with_name("packages.txt"))}
    packages = [listed.get(name, Package(name)) for name in names or listed]
    # In this order a census that is cut short is a fair sample too.
    random.Random(1).shuffle(packages)
    return packages[:sample]


def load(record: Path) -> dict[str, Result]:
    return {path: Result(**it) for path, it in json.loads(record.read_text())["files"].items()}


def survey(
    package: Package, tree: Tree, bench: Bench, kept: dict[str, Result], record: Path
) -> None:
    version, files = tree.unpack(package)
    results = {}
    for path in files:
        name = f"/{path.relative_to(tree.root)}"
        if binary := examine(path):
            results[name] = asdict(kept.get(name) or bench.judge(path, binary, package.runs))
    draft = record.with_suffix(".new")
    draft.write_text(json.dumps({"version": version, "files": results}, indent=1))
    draft.replace(record)


def main() -> int:
    options = arguments()
    work = options.work.absolute()
    tree, packages = Tree(work), chosen(options.names, options.sample)
    (work / "results").mkdir(exist_ok=True)
    records = [work / f"results/{package.name}.json" for package in packages]
    bench, is_whole = None if options.report else Bench(work, tree.root), True
    for number, (package, record) in enumerate(zip(packages, records, strict=True), 1):
        known = load(record) if record.exists() and options.again != "all" else None
        kept = {
            name: it
            for name, it in (known or {}).items()
            if not (options.again and it.verdict in FAILURES)
        }
        if bench and kept != known:
            print(f"[{number}/{len(packages)}] {package.name}", file=sys.stderr, flush=True)
            try:
                survey(package, tree, bench, kept, record)
            except subprocess.CalledProcessError as error:
                print(
                    f"census: cannot unpack {package.name}: {error.stderr.strip()}", file=sys.stderr
                )
                is_whole = False

    done = [record for record in records if record.exists()]
    results = {f"{it.stem}: {name}": result for it in done for name, result in load(it).items()}
    print(report(len(done), results))
    return 0 if is_whole and all(result.verdict != WRONG for result in results.values()) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"census: {error}")
