"""Check, apply or revert the patch in patches/ that fits a Megatron-LM tree.

    python tools/patch_megatron.py {check,apply,revert} TREE

A patch appends lines to one file, and names the hashes of the files that it fits. No other tree is touched.
"""

import argparse
import hashlib
import re
import sys
from pathlib import Path


class Patch:
    def __init__(self, path: Path) -> None:
        text = path.read_text()
        self.name = path.name
        self.hashes = {name: digest for digest, name in re.findall(r"^sha256 (\w+) (\S+)$", text, re.M)}
        self.target = re.findall(r"^\+\+\+ b/(\S+)$", text, re.M)[0]
        self.added = "".join(line[1:] for line in text.split(" @@\n")[1].splitlines(keepends=True)).encode()

    def unpatched(self, tree: Path, name: str) -> bytes:
        content = (tree / name).read_bytes() if (tree / name).is_file() else b""
        return content.removesuffix(self.added) if name == self.target else content

    def misfits(self, tree: Path) -> list[str]:
        return [
            name
            for name, digest in self.hashes.items()
            if hashlib.sha256(self.unpatched(tree, name)).hexdigest() != digest
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["check", "apply", "revert"])
    parser.add_argument("tree", type=Path, help="the folder that holds megatron/training")
    args = parser.parse_args()
    patches = map(Patch, sorted((Path(__file__).parents[1] / "patches").glob("*.patch")))
    patch = min(patches, key=lambda each: len(each.misfits(args.tree)))
    if misfits := patch.misfits(args.tree):
        sys.exit(
            f"No patch fits {args.tree}. The nearest, {patch.name}, differs in: {', '.join(misfits)}. "
            "`megatron-kl run` needs no patch."
        )
    target = args.tree / patch.target
    original = patch.unpatched(args.tree, patch.target)
    if args.action != "check":
        target.write_bytes(original + patch.added if args.action == "apply" else original)
    print(f"{patch.name} fits, and is {'not ' * (target.read_bytes() == original)}applied.")


if __name__ == "__main__":
    main()
