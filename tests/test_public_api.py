"""The public names are kept for good. After adding one, run: python -m tests.reference"""

import inspect

import pytest

from tests import reference


def test_names_signatures_and_flags_are_as_pinned():
    assert reference.pins().splitlines() == reference.PINS.read_text("utf-8").splitlines()


def test_the_reference_page_is_current():
    assert reference.page().splitlines() == reference.PAGE.read_text("utf-8").splitlines()


@pytest.mark.parametrize("name", dict(reference.documented()))
def test_each_public_name_has_an_example(name):
    assert ">>> " in inspect.getdoc(dict(reference.documented())[name])
