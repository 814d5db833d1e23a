"""Runs `figleaf scan`, and writes the skin maps for `--maps`."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import tee
from pathlib import Path

from figleaf.core.errors import FigleafError
from figleaf.core.verdict import PublicVerdict, build_public_verdict
from figleaf.media.files import FoundFile
from figleaf.registry.catalog import merge_thresholds
from figleaf.runtime.terminal import print_stderr
from figleaf.scanning.output import JsonLinesWriter, TableWriter, VerdictReporter
from figleaf.scanning.scanner import FileScanner, ScanResult, extract_skin_map_png


def run_scan(
    paths: Sequence[Path],
    scanner: FileScanner,
    *,
    as_json: bool,
    maps_directory: Path | None,
    process_count: int | None,
) -> int:
    """Print a verdict for each image under `paths`, then a summary. Return the exit code."""
    map_writer = SkinMapWriter(maps_directory, paths) if maps_directory else None
    if map_writer:
        scanner = replace(scanner, extract=extract_skin_map_png)
        if any(map_writer.directory.is_relative_to(path.resolve()) for path in paths):
            print_stderr(f"Not scanning {maps_directory}, the --maps directory.")

    score_names = merge_thresholds(scanner.models.members)
    writer = JsonLinesWriter() if as_json else TableWriter(score_names)
    reporter = VerdictReporter(paths, writer, maps_directory)
    maps_failed, convert = False, partial(_to_public_result, scanner.policy.id)
    entries, files = tee(reporter.iter_images())
    results = scanner.map_results(convert, entries, process_count)
    with reporter.show_progress("Scanning"), closing(results):
        for (verdict, png), file in zip(results, files, strict=True):
            try:
                if map_writer and png:
                    map_writer.write(file, png)
            except OSError as error:
                maps_failed = True
                print_stderr(f"figleaf: no skin map for {file.path}: {error.strerror}")
            reporter.add(file.path, verdict)
    print_stderr(reporter.format_summary("Scanned"))
    if maps_failed:
        print_stderr("figleaf: not every skin map could be written")
    return 2 if maps_failed else reporter.exit_code


def _to_public_result(policy_id: str, result: ScanResult) -> tuple[PublicVerdict, bytes | None]:
    """Return the verdict of `result` and its skin map, if that was extracted."""
    outcome, reasons = result.decision.outcome, result.decision.reasons
    verdict = build_public_verdict(
        outcome, reasons, result.findings, sha256=result.sha256, policy=policy_id
    )
    return verdict, result.extract


class SkinMapWriter:
    """Writes the skin map of each file under `roots` into `directory`.

    A map's name is its file's path relative to the scanned directory, or the name of a file that is
    itself a root. If those names could collide, paths are relative to the roots' common ancestor.
    """

    def __init__(self, directory: Path, roots: Sequence[Path]) -> None:
        self.directory = directory.resolve()
        root_directories = set(filter(Path.is_dir, roots))
        absolute = {root: _resolve_parent(root) for root in roots}
        distinct = set(absolute.values())
        if not root_directories and len({path.name for path in distinct}) == len(distinct):
            names = {root: Path(path.name) for root, path in absolute.items()}
        else:
            ancestor = os.path.commonpath(distinct)
            names = {root: path.relative_to(ancestor) for root, path in absolute.items()}
        self._targets = {root: self.directory / name for root, name in names.items()}
        self._inputs = {root.resolve() for root in roots}
        for root in root_directories:
            if self._targets[root].resolve() in self._inputs:
                message = f"--maps would write among the images in {root}; name another directory"
                raise FigleafError(message)
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            raise FigleafError(f"--maps takes a directory; {directory} is a file") from None
        except OSError as error:
            raise FigleafError(f"--maps {directory}: {error.strerror}") from None

    def write(self, file: FoundFile, png: bytes) -> None:
        """Write `png` as the map of `file`.

        Raises `OSError`, also if the map would replace an input or lie outside `directory`.
        """
        path = Path(f"{self._targets[file.root] / file.path.relative_to(file.root)}.png").resolve()
        if not path.is_relative_to(self.directory):
            raise OSError(0, "a symbolic link points outside the --maps directory")
        if path in self._inputs:
            raise OSError(0, "it would replace a scanned image")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # never write through a hard link or into a pipe
        path.write_bytes(png)


def _resolve_parent(root: Path) -> Path:
    """Return `root` as an absolute path without "..", keeping the name of a final symbolic link."""
    return root.resolve() if root.name in ("", "..") else root.parent.resolve() / root.name
