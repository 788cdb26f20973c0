"""Plants one bug at a time in a copy of the sources, and checks that the tests catch each.

    python3 tests/mutants/run.py [WORDS_OF_A_TITLE]

The copy and its build are in build/mutants.
"""

import re
import subprocess
import sys
from pathlib import Path

from catalog import MUTANTS

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "build" / "mutants"


def run(*command, check=True):
    result = subprocess.run(command, cwd=COPY, capture_output=True, text=True)
    if check and result.returncode != 0:
        sys.exit(result.stdout + result.stderr)
    return result


def copy_sources():
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        source, copy = ROOT / name, COPY / name
        if source.exists() and not (copy.exists() and copy.read_bytes() == source.read_bytes()):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(source.read_bytes())
            copy.chmod(source.stat().st_mode)


def first_failure(suite):
    run("cmake", "--build", "--preset", "release", "--target", suite.target)
    options = ("--stop-on-failure", "--timeout", "300", "-R", suite.tests)
    result = run("ctest", "--preset", "release", *options, check=False)
    if result.returncode == 0:
        return None
    test = result.stdout.split("The following tests FAILED:")[1].split()[2]
    complaint = re.search(r"^(?:in a .*?|chaos): (.*)", result.stdout, re.MULTILINE)
    return f"{test} ({complaint[1][:70]})" if complaint else test


def main():
    chosen = [mutant for mutant in MUTANTS if " ".join(sys.argv[1:]) in mutant.title]
    copy_sources()
    run("cmake", "--preset", "release", "-DTENSORD_WERROR=OFF")
    for suite in {mutant.suite for mutant in chosen}:
        if failure := first_failure(suite):
            sys.exit(f"{failure} fails without any planted bug")
    survivors = 0
    for mutant in chosen:
        path = COPY / mutant.file
        original = path.read_text()
        if original.count(mutant.old) != 1:
            sys.exit(f"{mutant.file} does not have exactly one {mutant.old!r}")
        path.write_text(original.replace(mutant.old, mutant.new))
        failure = first_failure(mutant.suite)
        path.write_text(original)
        survivors += failure is None
        print(f"{mutant.title}: {f'caught by {failure}' if failure else 'SURVIVED'}", flush=True)
    sys.exit(survivors > 0 or not chosen)


if __name__ == "__main__":
    main()
