"""The manual's examples run unmodified, its links resolve, and the reference has no gaps."""

import ast
import dataclasses
import hashlib
import importlib.util
import inspect
import re
import runpy
import tomllib
from annotationlib import Format
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# Holds a digest of each example of a released manual, and a copy of those that have since changed.
RELEASED_MANUAL = ROOT / "tests/stored/manual-0.1.0"

# An example that contains the key needs the package.
OPTIONAL_PACKAGES = {
    "stable_baselines3": "stable_baselines3",
    "onnxruntime": "onnxruntime",
    "mpe2": "mpe2",
    "ALE/": "ale_py",
    "MiniGrid-": "minigrid",
    "PointMaze_": "gymnasium_robotics",
}
# The examples of every other file are slow.
FAST_FILES = {"bonuses", "contextual-gap", "costly-features", "custom-environment", "environments"}
EXTRAS_FILES = {"other-libraries"}


def read_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def make_parameter(path):
    mark = pytest.mark.extras if path.stem in EXTRAS_FILES else pytest.mark.slow
    return pytest.param(path, id=path.stem, marks=() if path.stem in FAST_FILES else mark)


def is_runnable(example):
    return all(
        importlib.util.find_spec(package)
        for marker, package in OPTIONAL_PACKAGES.items()
        if marker in example
    )


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/generate_reference.py")))


@pytest.mark.parametrize("page", [make_parameter(page) for page in PAGES if read_examples(page)])
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.stem == "search":  # its target takes about 700k Atari steps
        monkeypatch.setattr("outrider.runner.budget._DEFAULT_SECONDS", 20.0)
    if not (examples := list(filter(is_runnable, read_examples(page)))):
        pytest.skip("needs a package that is not installed")
    Path("example.py").write_text("\n".join(examples), "utf-8")
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.parametrize("path", [*map(make_parameter, sorted(RELEASED_MANUAL.glob("*.py")))])
def test_released_example_runs_unchanged(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")


def test_every_released_example_is_in_manual_or_has_frozen_copy():
    examples = [example for page in PAGES for example in read_examples(page)]
    examples += [path.read_text("utf-8") for path in RELEASED_MANUAL.glob("*.py")]
    digests = {hashlib.sha256(example.encode()).hexdigest()[:16] for example in examples}
    released = map(str.split, (RELEASED_MANUAL / "digests.txt").read_text("utf-8").splitlines())
    missing = [location for digest, location in released if digest not in digests]
    assert not missing, f"Copy the released text of these examples to {RELEASED_MANUAL}."


def test_claims_page_matches_stored_results():
    script = runpy.run_path(str(ROOT / "benchmarks/claims.py"))
    assert script["render_page"]() == script["PAGE_PATH"].read_text("utf-8")


def test_custom_bonus_example_is_under_30_lines():
    assert read_examples(ROOT / "docs/how-to/add-a-bonus.md")[0].count("\n") < 30


@pytest.mark.parametrize("kind", ["backend", "learner", "sampler"])
def test_extension_guide_shows_tested_classes(kind):
    [example] = read_examples(ROOT / f"docs/how-to/add-a-{kind}.md")
    tested_source = (ROOT / f"tests/test_extension_{kind}.py").read_text("utf-8")
    for node in ast.parse(example).body:
        if isinstance(node, ast.ClassDef):
            assert ast.get_source_segment(example, node) in tested_source, node.name


def test_links_resolve_to_files_and_headings():
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / (path or page.name)
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page, anchor)


def test_site_navigation_lists_every_page():
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    listed_pages = {ROOT / "docs" / path for path in re.findall(r"[\w/-]+\.md", str(navigation))}
    assert listed_pages == set(ROOT.glob("docs/**/*.md"))


def test_every_setting_is_documented(generator):
    undocumented = [
        f"{cls.__name__}.{field.name}"
        for classes in generator.get_settings_classes().values()
        for cls in classes.values()
        for field in dataclasses.fields(cls)
        if field.name not in generator.get_descriptions(cls)
    ]
    assert undocumented == []
    assert "| `clip_range` |" in "".join(generator.render_settings())


def test_every_argument_of_public_function_is_documented(generator):
    undocumented = [
        f"{module_name}.{name}({argument})"
        for module_name in generator.PUBLIC_MODULES
        for name, value in generator.get_public_objects(module_name).items()
        if inspect.isfunction(value)
        for argument in inspect.signature(value, annotation_format=Format.STRING).parameters
        if argument not in generator.get_descriptions(value)
    ]
    assert undocumented == []
