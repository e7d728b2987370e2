"""The built-in rewards, on answers in the forms that public data sets have. The rows are our own."""

from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_kl.app.train.rewards import Reward, Sample, contains, exact, f1, math_verify
from megatron_kl.data.prompts import Prompt, read_prompts
from tests.support.commands import refusal, trained_tokenizer
from tests.support.files import CONTAINERS, save

WORKED = "She sells 16 - 7 = <<16-7=9>>9 eggs.\nAt $2 each that is 9 * 2 = $<<9*2=18>>18.\n#### 18"
# answer, right responses, wrong responses
PLAIN = [
    (WORKED, ["18", " 18.", "$18", "18.00", r"\boxed{18}", "2 * 9\n#### 18", WORKED], ["9", "180", "1.8", "-18", ""]),
    ("18", ["9 * 2\n#### 18"], ["10 + 10\n#### 20", ".18", "1,018"]),
    ("10 * 100\n#### 1,000", ["1000", "1,000", "$1,000.00"], ["1", "0", "100", "1.000", "10,000"]),
    ("3 - 13\n#### -10", ["-10", "\N{MINUS SIGN}10", "-$10"], ["10", "$10", "-100"]),
    ("025", ["25", "025"], ["250", "2.5", "0.25"]),
    (r"\$18.90", ["18.90", "18.9", "$18.90", r"\$18.90"], ["18", "1890", "18.09"]),
    (r"10,\!080", ["10080", "10,080"], ["10", "80"]),
    (r"2,\! 500,\! 000", ["2500000"], ["2", "500"]),
    (["7"], ["7"], ["5", "77"]),
    (["0.5", "50"], [".5", "50"], ["5"]),
    (5.0, ["5", "5.0"], ["50", "0"]),
    (0, ["0", "0.0"], ["1", "10", ""]),
    (1e-7, ["0.0000001"], ["0", "0.0000002", "7"]),
    (Decimal("2.50"), ["2.5"], ["25"]),
    (12345678901234567890123456789012, ["12345678901234567890123456789012"], ["12345678901234567890123456789013"]),
]
WORDS = [
    (["Lutetia", "paris"], ["Paris", "**Paris**", " lutetia."], ["Rome", "Parisian"]),
    ({"text": ["Denver", "the Broncos"], "answer_start": [177, 180]}, ["denver", "The Broncos"], ["177", "text"]),
    ({"value": "Ada Lovelace", "aliases": ["Ada King"], "type": "Entity"}, ["Ada King", "ada lovelace"], ["Entity"]),
    ({"target": ["Oslo"]}, ["Oslo"], ["target"]),
    (r"\text{Evelyn}", ["Evelyn"], ["text", "Carla"]),
    ("well known", ["well-known"], ["unknown"]),
    (True, ["true"], ["False", "1"]),
    ("?", ["?"], ["!", ""]),
]
FORMULAS = [
    (r"\frac{1}{2}", [r"So \boxed{0.5}", "1/2", r"It is $\dfrac12$."], [r"\boxed{2}", "1"]),
    (r"\$18.90", [r"She pays \$18.90.", r"So $\boxed{\$18.90}$", "It costs $18.90"], [r"She pays \$18.00."]),
    (r"\$32,\!348", [r"\boxed{32348}", "It is 32,348"], [r"\boxed{348}"]),
    (WORKED, ["She makes $18 a day.", "The answer is **18**.", "**18**"], ["She sells 9 eggs."]),
    ("2", [r"\boxed{2}"], [r"2\sqrt{3}", r"2\pi"]),
    (r"3\sqrt{13}", [r"\boxed{\sqrt{117}}", r"3 \sqrt{13}"], ["3", r"\boxed{13}"]),
    (r"\text{Evelyn}", [r"\boxed{\text{Evelyn}}", r"\boxed{Evelyn}", "Evelyn"], [r"\boxed{\text{Carla}}"]),
    (r"\text{(C)}", [r"\boxed{C}", r"\boxed{\text{(C)}}"], [r"\boxed{B}"]),
    (r"5.4 \text{ cents}", [r"\boxed{5.4}"], [r"\boxed{54}"]),
    (r"864 \mbox{ inches}^2", [r"\boxed{864}"], [r"\boxed{2}"]),
    (r"90^\circ", [r"\boxed{90}", r"\boxed{90^{\circ}}", "It is 90 degrees."], [r"\boxed{9}"]),
    (r"10\%", [r"\boxed{10\%}", r"\boxed{10}", r"\boxed{0.1}", "It is 10%."], [r"\boxed{11\%}"]),
    ("12.5%", [r"So $\boxed{12.5 \%}$.", r"It is $12.5\%$", "12.5%"], ["125%", "1250%"]),
    ("0.25", [r"\boxed{25\%}"], [r"\boxed{25}"]),
    (r"1\,000", ["1000", "1 000"], ["0", "1"]),
    ("yes", ["Yes.", r"\boxed{yes}"], ["No."]),
    (r"(3,4]", [r"\boxed{(3, 4]}", "(3, 4]"], [r"\boxed{[3,4]}", r"\boxed{(3,4)}", "4"]),
    (r"x \in [-2,7]", [r"\boxed{[-2, 7]}"], [r"\boxed{[-2, 6]}"]),
    (r"(-\infty, 2) \cup (3, \infty)", [r"\boxed{(3,\infty)\cup(-\infty,2)}"], [r"\boxed{(3,\infty)}"]),
    (r"\left( 3, \frac{\pi}{2} \right)", [r"\boxed{(3, \pi/2)}"], [r"\boxed{(\pi/2, 3)}", "3"]),
    (
        "\\begin{pmatrix} -1/3 \\\\\n 2/3 \\end{pmatrix}",
        [r"\boxed{\begin{pmatrix} -\frac{1}{3} \\ \frac{2}{3} \end{pmatrix}}"],
        [r"\boxed{\begin{pmatrix} 1/3 \\ 2/3 \end{pmatrix}}", "2/3"],
    ),
    ("1,-2", [r"\boxed{-2, 1}"], [r"\boxed{1}", r"\boxed{-2}"]),
    ("6 - 5i", [r"\boxed{-5i + 6}"], [r"\boxed{6}"]),
    ("y = 2x + 3", [r"\boxed{y = 3 + 2x}"], [r"\boxed{3}"]),
    (r"52_8", [r"\boxed{52_8}"], [r"\boxed{53_8}"]),
    (["$2^{10}$"], [r"\boxed{1024}"], [r"\boxed{2}"]),
    (["$13,$4$"], [r"\boxed{13, 4}"], [r"\boxed{13}"]),
    (["$1$, $3$"], [r"\boxed{3, 1}"], [r"\boxed{3}"]),
    (r"Since $2 + 2 = 4$, it is $\boxed{\frac{4}{3}}$.", ["4/3"], ["4"]),
    ("4.5e-9", [r"\boxed{4.5 \times 10^{-9}}", "4.5e-9"], ["0", r"\boxed{4.6 \times 10^{-9}}"]),
]


def misjudged(reward, rows):
    cases = [(text, answer, 1) for answer, right, _ in rows for text in right]
    cases += [(text, answer, 0) for answer, _, wrong in rows for text in wrong]
    return [case for case in cases if reward(*case[:2]) != case[2]]


def check(spec, *answers):
    Reward(spec).check(Prompt(f"line {n}", "q", None, {"answer": answer}) for n, answer in enumerate(answers, 1))


@pytest.mark.parametrize("reward", [exact, contains, f1])
def test_right_answers_score_one_and_wrong_ones_zero(reward):
    assert misjudged(reward, PLAIN + WORDS) == []


def test_what_sets_the_three_apart():
    assert [reward("the city Paris", "Paris") for reward in (exact, contains, f1)] == [0, 1, 0.5]
    assert [contains(text, 4) for text in ("It is 4.", "It is 42", "It is -4", "It is 4.5")] == [1, 0, 0, 0]
    assert contains("答案是北京", "北京") == contains("<answer>4</answer>", 4) == 1
    assert [reward("18 + 2\n#### 20", 18) for reward in (exact, contains, f1)] == [0, 1, 0]
    assert contains("#### Working\nIt is 4, as\nwe saw.", 4) == 1


def test_exact_answers_keep_their_arithmetic():
    wrong = [(".5", "5"), ("5", "\N{MINUS SIGN}5"), ("1/2", "1+2")]
    wrong += [("x>3", "x<3"), ("-x", "x"), ("a-b", "a*b"), (r"-\pi", r"\pi"), ("1,2", "12")]
    right = [("x > 3", "x>3"), ("2 * 3", "2*3")]
    assert [exact(*case) for case in wrong + right] == [0] * len(wrong) + [1] * len(right)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.decimals(-(10**7), 10**7, places=2), st.decimals(-30, 30, places=2), st.sampled_from(["f", ",f", "012.4f"]))
def test_a_number_equals_only_itself_however_it_is_written(number, offset, spelling):
    for reward in (exact, contains, f1):
        assert reward(format(number + offset, spelling), f"1 + 1 = 2\n#### {number:,}") == (offset == 0)
        assert reward(format(number, spelling), float(number)) == 1


@pytest.mark.filterwarnings("ignore:The reward math takes a list")
def test_the_maths_reward():
    pytest.importorskip("math_verify")
    check("math", *(answer for answer, *_ in PLAIN + FORMULAS))
    assert misjudged(math_verify, PLAIN + FORMULAS) == []


@pytest.mark.parametrize("spec", ["exact", "contains", "f1", "math"])
def test_only_what_follows_the_thinking_counts(spec):
    pytest.importorskip("math_verify")
    prompt = Prompt("line 1", "q", None, {"answer": "14"})
    cases = [
        ("q", r"<think>Perhaps \boxed{12}? No.</think> \boxed{14}", 1),
        ("q", r"<think>Perhaps \boxed{14}? No.</think> \boxed{12}", 0),
        ("q", r"<think>\boxed{14}", 0),
        ("q", r"<THOUGHT>\boxed{12}</THOUGHT>\boxed{14}", 1),
        ("q", r"<think>\boxed{12}</think> <answer> 14 </answer>", 1),
        ("q", r"<think><answer>14</answer></think> <answer>12</answer>", 0),
        ("q<think>\n", r"\boxed{14}", 0),
        ("q<think>\n", r"\boxed{12}</think>\boxed{14}", 1),
        ("q<think>\n\n</think>\n", r"\boxed{14}", 1),
    ]
    samples = [Sample(prompt=prompt, prompt_ids=[1], response_ids=[2], prompt_text=a, response=b) for a, b, _ in cases]
    assert [each.reward for each in Reward(spec).score(samples)] == [right for *_, right in cases]


def test_a_list_holds_parts_where_the_row_says_so():
    pytest.importorskip("math_verify")
    responses = (r"\boxed{2}", r"\boxed{3, 2}")
    assert [math_verify(text, ["$2$", "$3$"], is_multiple_answer=True) for text in responses] == [0, 1]
    assert [math_verify(text, ["$2$", "$3$"], is_multiple_answer=False) for text in responses] == [1, 0]


@pytest.mark.parametrize(
    ("spec", "answer", "cause"),
    [
        *(("exact", blank, "is blank") for blank in (None, " ", [], [""], float("nan"), {"text": []})),
        ("f1", {"result": 3}, "needs one of the keys"),
        *(("math", broken, "finds no formula") for broken in (r"\frac{1}{", "$", r"\$", r"\boxed{}", r"\(")),
    ],
)
def test_an_answer_that_cannot_be_read_is_found_by_the_check(spec, answer, cause):
    if spec == "math":
        pytest.importorskip("math_verify")
    with pytest.raises(ValueError, match=f"line 2: .*{cause}"):
        check(spec, "1", answer)


@pytest.mark.parametrize(
    ("specs", "columns", "right", "wrong"),
    [
        ("exact contains f1 math", {"solution": ["Try 5 first"], "final_answer": ["7"]}, "7", "5"),
        ("exact contains f1 math", {"answer": WORKED}, "18", "9"),
        ("exact math", {"answer": "025"}, "25", "2.5"),
        ("math", {"solution": r"It was $\boxed{\$18.90}$, not 21.", "answer": r"\$18.90"}, "18.90", "21"),
    ],
    ids=["olympiadbench", "gsm8k", "aime", "math-500"],
)
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_files_row_is_judged_by_its_final_answer(tmp_path, container, specs, columns, right, wrong):
    pytest.importorskip("math_verify")
    (prompt,) = read_prompts(save(tmp_path, [{"question": "q", **columns}], container))
    samples = [Sample(prompt=prompt, prompt_ids=[1], response_ids=[2], response=text) for text in (right, wrong)]
    for spec in specs.split():
        reward = Reward(spec)
        reward.check([prompt])
        assert [each.reward for each in reward.score(samples)] == [1, 0], spec


def test_train_finds_an_unreadable_answer_before_step_0(tiny, tmp_path):
    pytest.importorskip("math_verify")
    rows = [{"problem": "what comes after seven", "answer": answer} for answer in [r"\$18.90"] * 50 + [r"\frac{1}{"]]
    model = trained_tokenizer(tiny(vocab_size=300), tmp_path / "model")
    said = refusal(1, "train", model=model, prompts=save(tmp_path, rows), reward="math", output=tmp_path / "run")
    assert "line 51: the reward math can't read the answer" in said
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
