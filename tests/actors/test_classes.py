"""Classes from a notebook and from a script."""

import pytest

from tests.forum.test_notebook import run_notebook
from tests.support.processes import run_script

DEFINITIONS = """
import dataclasses
import cump

@dataclasses.dataclass
class Word:
    text: str

class Splitter:
    def __init__(self, mark):
        self.mark = mark

    def first(self, text):
        print("splitting")
        return next(self.words(text))

    def words(self, text):
        yield from map(Word, text.split(self.mark))

class Shouter:
    @cump.batched(8, 0.001)
    def shout(self, words):
        return [dataclasses.replace(word, text=word.text.upper()) for word in words]
"""

START = "splitter, shouter = cump.Actor(Splitter, [' ']), cump.Actor(Shouter)"
CHAIN = "shouter.remote.shout(splitter.remote.first('one two'))"


def test_an_actor_in_a_real_kernel(tmp_path):
    cells = [
        DEFINITIONS,
        START,
        f"print(await {CHAIN} == Word('ONE'))",
        "print([word.text async for word in splitter.remote.words('a b-c')])",
        "splitter.restart(['-']); print(list(splitter.remote.words('a b-c')) == [Word('a b'), Word('c')])",
        "splitter.close(); shouter.close()",
    ]
    shown = run_notebook(cells, tmp_path)
    assert sorted(shown[2].split()) == ["True", "splitting"]
    assert shown[3:5] == ["['a', 'b-c']\n", "True\n"]


@pytest.mark.parametrize("guard", ["if __name__ == '__main__'", "if True"])
def test_an_actor_in_a_script_that_never_closes_it(guard):
    result = run_script(f"{DEFINITIONS}\n{guard}:\n    {START}\n    print({CHAIN}.result() == Word('ONE'))")
    assert (result.stdout, result.stderr) == ("splitting\nTrue\n", "")
