"""ms-swift's real trainers on the simulated device: against stock, against float64, and across a resume."""

import functools
import itertools
import statistics

import pytest
import torch
from safetensors.torch import load_file

from tests.hosts.ms_swift import float64, jobs, server
from tests.hosts.ms_swift.jobs import GKD, GRPO, LORA, RESUMABLE, SFT
from tests.support.models import load

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not server.FOLDER, reason="MS_SWIFT_PATH names no installation")]
TP = "--tensor_model_parallel_size 2"
PP = "--pipeline_model_parallel_size 2"
CP = "--context_parallel_size 2"
BF16 = "--torch_dtype bfloat16 --bf16 true"
OVERLAP = "--overlap_grad_reduce true --overlap_param_gather true"
UNROUNDED = "--cross_entropy_loss_fusion false"  # for stock, whose fused loss rounds its gradient to bf16
DROPOUT = """--megatron_extra_kwargs '{"hidden_dropout": 0.1}'"""  # with peft 0.19 or later, LoRA's own is lost
EVAL = "--split_dataset_ratio 0.25 --eval_steps 1 --eval_iters 1"


@pytest.fixture(scope="module")
def on_ranks():
    with server.swift_ranks() as launch:
        yield launch


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return jobs.Files(tmp_path_factory.mktemp("swift"))


class Run:
    def __init__(self, output, by_rank):
        self.output = output
        self.by_rank = by_rank
        assert "refusal" not in by_rank[-1], by_rank[-1]["traceback"]
        self.steps = by_rank[-1]["batches"]
        self.warnings = by_rank[-1]["warnings"]
        self.rows, self.evaluations = jobs.logged(output)

    def column(self, name):
        return [row[name] for row in self.rows if name in row]

    @property
    def weights(self):
        (file,) = (self.output / "last-checkpoint").glob("*.safetensors")
        return load_file(file)


@pytest.fixture
def launch(on_ranks, files, tmp_path):
    """launch(ranks, (command, settings), ...) runs the jobs in turn. Their folders are tmp_path / 0, 1 and so on."""
    numbers = itertools.count()

    def run(size, *pairs, refused=False):
        common = f"--model {files.model()} --dataset {files.chats}"
        commands = [command.replace(" ", f" {common} ", 1) for command, _ in pairs]
        outputs = [tmp_path / str(next(numbers)) for _ in pairs]
        triples = list(zip(commands, [settings for _, settings in pairs], outputs, strict=True))
        by_job = list(zip(*on_ranks(size, jobs.run_all, triples, timeout=150), strict=True))
        return by_job if refused else [Run(*each) for each in zip(outputs, by_job, strict=True)]

    return run


def assert_same_training(run, weights, *, start, rel=2e-4):
    """Each tensor's change is compared, since that follows its gradients."""
    assert run.weights.keys() == weights.keys()
    for name, found in run.weights.items():
        before = start.get(name, 0)
        change = weights[name].double() - before
        assert (found.double() - before - change).norm() <= rel * change.norm() + 1e-6, name


def assert_as_stock(ours, stock, *, model, keys=("loss", "grad_norm"), rel=2e-4):
    for key in keys:
        assert ours.column(key) == pytest.approx(stock.column(key), rel=rel, abs=1e-6), key
        assert ours.column(key)
    assert [row["eval_loss"] for row in ours.evaluations] == pytest.approx(
        [row["eval_loss"] for row in stock.evaluations], rel=rel, abs=1e-6
    )
    if rel < 1e-3:  # half precision rounds the changes away
        assert_same_training(ours, stock.weights, start=load(model).state_dict(), rel=rel)


def assert_as_float64(run, loss, *, model, steps=None, **options):
    trained, metrics = float64.train(model, steps or run.steps, functools.partial(loss, **options))
    weights = {name: value for name, value in trained.state_dict().items() if name in run.weights}
    assert_same_training(run, weights, start=load(model).state_dict())
    return metrics


def assert_resumed(resumed, whole, keys):
    for key in keys:
        assert resumed.column(key) == whole.column(key)[-len(resumed.column(key)) :], key
    assert len(resumed.rows) < len(whole.rows)
    assert all(torch.equal(value, whole.weights[name]) for name, value in resumed.weights.items())


def lagged(history):
    return history[max(len(history) - 2, 0)]


def test_sft_at_tp2_is_stocks_and_has_the_anchors_gradient_and_resumes(launch, files, tmp_path):
    settings = "kl_coef=2,kl_target=0.001,kl_penalty_step_lag=1"
    anchored = f"{SFT} {TP} {RESUMABLE} --train_iters 4 --save_steps 2"
    stock, fused, whole, resumed = launch(
        2,
        (f"{SFT} {TP} {EVAL} {UNROUNDED}", None),
        (f"{SFT} {TP} {EVAL}", "1"),
        (anchored, settings),
        (f"{anchored} --mcore_model {tmp_path}/2/checkpoint-2 --finetune false", settings),
    )
    assert_as_stock(fused, stock, model=files.model())
    assert fused.evaluations
    assert not list(fused.output.glob("*/megatron_kl"))
    coefs = whole.column("kl/coef")
    kls = assert_as_float64(whole, float64.sft, model=files.model(), coefs=coefs, reference=lagged)
    assert whole.column("kl/mean") == pytest.approx(kls, rel=1e-3, abs=1e-7)
    assert len(set(coefs)) == 3
    assert_resumed(resumed, whole, ["loss", "kl/coef", "kl/mean"])


def test_sft_with_weighted_tokens_a_teacher_pipelines_and_replicas(launch, files):
    teacher = files.model(drift=0.05)
    tied = files.model(tie_word_embeddings=True)
    weighted = "--enable_dft_loss true --enable_channel_loss true --loss_scale default+react --padding_free false"
    piped, replicated = launch(
        2,
        (f"{SFT} {PP} {weighted} {EVAL}", f"kl_coef=0.5,kl_ref_checkpoint={teacher}"),
        (f"{SFT} {OVERLAP} --model {tied}", "kl_coef=5,kl_plain_loss=true"),
    )
    fixed = load(teacher)
    assert_as_float64(piped, float64.sft, model=files.model(), coefs=[0.5] * 2, reference=lambda _: fixed, dft=True)
    steps = [first + second for first, second in zip(*(rank["batches"] for rank in replicated.by_rank), strict=True)]
    assert_as_float64(replicated, float64.sft, model=tied, steps=steps, coefs=[5] * 2, reference=lambda past: past[0])


def test_sft_with_lora_and_dropout_resumes_from_either_kind_of_checkpoint(launch, files, tmp_path):
    anchored = f"{SFT} {LORA} {DROPOUT} {TP} {RESUMABLE} --train_iters 3 --save_steps 2"
    settings = "kl_coef=2,kl_target=0.001"
    stock, tiny_coef, whole, resumed, from_safetensors = launch(
        2,
        (f"{SFT} {LORA} {DROPOUT} {TP} {UNROUNDED}", None),
        (f"{SFT} {LORA} {DROPOUT} {TP}", "kl_coef=1e-12"),
        (anchored, settings),
        (f"{anchored} --mcore_adapter {tmp_path}/2/checkpoint-2 --finetune false", settings),
        (
            f"{SFT} {LORA} {DROPOUT} {TP} --train_iters 3 --adapters {tmp_path}/2/checkpoint-2 --finetune false",
            settings,
        ),
    )
    assert_as_stock(tiny_coef, stock, model=files.model())
    assert whole.column("kl/mean")[0] == 0 < whole.column("kl/mean")[-1]
    assert_resumed(resumed, whole, ["loss", "kl/coef", "kl/mean"])
    assert from_safetensors.column("kl/coef") == whole.column("kl/coef")[-1:]
    assert from_safetensors.column("kl/ref_step") == [0]


def test_sft_with_multi_token_prediction(launch, files):
    command = f"{SFT} {EVAL} {UNROUNDED} --mtp_num_layers 2 --mtp_shared_weights true --perform_initialization true"
    stock, fused, tiny_coef = launch(1, (command, None), (command, "1"), (command, "kl_coef=1e-12"))
    for run in (fused, tiny_coef):
        assert_as_stock(run, stock, model=files.model(), keys=("loss", "grad_norm", "mtp_2_loss"))


def test_gkd_at_tp2_is_stocks_and_float64s_and_resumes(launch, files, tmp_path):
    teacher = files.model(drift=0.05, hidden_size=48)
    command = f"{GKD} {TP} {RESUMABLE} --teacher_model {teacher} --save_steps 1"
    mixed = f"{command} --lmbda 0 --temperature 1.2 --sft_alpha 0.3"
    stock, ours, resumed, jsd = launch(
        2,
        (f"{command} {EVAL}", None),
        (f"{command} {EVAL}", "1"),
        (f"{command} {EVAL} --mcore_model {tmp_path}/1/checkpoint-1 --finetune false", "1"),
        (mixed, "kl_estimator=jsd,kl_jsd_beta=0.3"),
    )
    assert_as_stock(ours, stock, model=files.model())
    assert_resumed(resumed, ours, ["loss"])
    check = functools.partial(assert_as_float64, loss=float64.gkd, model=files.model(), teacher=load(teacher))
    assert ours.column("loss") == pytest.approx(check(ours, beta=1), rel=1e-4)
    assert jsd.column("loss") == pytest.approx(check(jsd, beta=0.3, temperature=1.2, sft_alpha=0.3), rel=1e-4)


def test_gkd_with_a_teachers_own_prompt_its_top_k_and_another_padding(launch, files):
    teacher = files.model(drift=0.05)
    wider = files.model(drift=0.05, vocab_size=jobs.VOCAB + 8)
    hinted = f"{GKD} {TP} --dataset {files.hinted} --beta 0.5"
    own, top, padded, as_stock = launch(
        2,
        (f"{hinted} --steps_per_generation 2", "1"),
        (f"{hinted} --teacher_model {teacher} --gkd_logits_topk 5 --temperature 0.8 --lmbda 0 --sft_alpha 0.3", "1"),
        (f"{GKD} {TP} --teacher_model {wider} --lmbda 0 --sft_alpha 0.3 --beta 0", "kl_vocab_size=259"),
        (f"{GKD} {TP} --teacher_model {wider} --train_iters 1", "1"),
    )
    check = functools.partial(assert_as_float64, loss=float64.gkd, model=files.model())
    assert min(check(own, teacher=None, beta=0.5)) > 1e-3
    check(top, teacher=load(teacher), beta=0.5, top_k=5, temperature=0.8, sft_alpha=0.3)
    check(padded, teacher=load(wider), beta=0, sft_alpha=0.3, vocab_size=259)
    assert "a teacher of 272 tokens for a student of 264" in as_stock.warnings


def test_gkd_in_pipelines_and_with_lora_as_its_own_teacher(launch, files):
    teacher = files.model(drift=0.05)
    opsd = f"{GKD} {LORA} {OVERLAP} --teacher_model {files.model()} --dataset {files.hinted} --beta 0.5"
    piped, stock, ours = launch(2, (f"{GKD} {PP} --teacher_model {teacher}", "1"), (opsd, None), (opsd, "1"))
    assert_as_float64(piped, float64.gkd, model=files.model(), teacher=load(teacher), beta=1)
    assert_as_stock(ours, stock, model=files.model())


def test_gkd_with_a_served_teacher(launch, files):
    command = f"{GKD} {TP} --sequence_parallel false --teacher_model_server stand-in --gkd_logits_topk 4 --beta 0.5"
    stock, ours = launch(2, (command, None), (command, "1"))
    assert_as_stock(ours, stock, model=files.model())


def test_experts_have_an_anchor_that_leaves_no_trace(launch, files):
    model = files.model("qwen3_moe")
    experts = f"--model {model} --model_type qwen3_moe --expert_model_parallel_size 2 --moe_aux_loss_coeff 0.1"
    command = f"{SFT} {UNROUNDED} {experts}"
    stock, tiny_coef = launch(2, (command, None), (command, "kl_coef=1e-12"))
    assert_as_stock(tiny_coef, stock, model=model, keys=("loss", "grad_norm", "load_balancing_loss"))


def test_grpo_at_tp2_is_stocks_and_has_our_estimators_gradient_and_resumes(launch, files, tmp_path):
    reference = files.model(drift=0.05)
    command = f"{GRPO} {TP} --sequence_parallel true --steps_per_generation 2 --temperature 0.9"
    plain = f"{command} --ref_model {reference} --beta 0.5 --log_entropy true --top_entropy_quantile 0.8"
    rolling = f"{command} {RESUMABLE} --train_iters 6 --save_steps 4"
    settings = "kl_coef=2,kl_target=0.001,kl_estimator=k3+,kl_penalty_step_lag=1"
    stock, fused, same_coef, whole, resumed = launch(
        2,
        (plain, None),
        (plain, "1"),
        (f"{plain} --beta 0", "kl_coef=0.5"),
        (rolling, settings),
        (f"{rolling} --mcore_model {tmp_path}/3/checkpoint-4 --finetune false", settings),
    )
    for run in (fused, same_coef):
        assert_as_stock(run, stock, model=files.model(), keys=("loss", "grad_norm", "kl", "entropy/entropy_mean"))
    coefs = whole.column("kl/coef")
    options = {"coefs": coefs, "reference": lagged, "estimator": "k3+", "per_batch": 2, "temperature": 0.9}
    kls = assert_as_float64(whole, float64.grpo, model=files.model(), **options)
    means = [statistics.fmean(first + second) for first, second in zip(kls[::2], kls[1::2], strict=True)]
    assert whole.column("kl/mean") == pytest.approx(means, rel=1e-3, abs=1e-7)
    assert coefs[4] != coefs[2]
    assert_resumed(resumed, whole, ["loss", "kl/coef", "kl/mean"])


def test_grpo_with_an_exact_divergence_a_share_and_the_hosts_correction(launch, files):
    reference = files.model(drift=0.05)
    command = f"{GRPO} --ref_model {reference} --beta 0.5"
    exact, piped, corrected, share = launch(
        2,
        (f"{command} {TP} --sequence_parallel true --temperature 0.9", "kl_estimator=full"),
        (f"{GRPO} {PP} {EVAL} --padding_free false", "kl_coef=5,kl_estimator=full,kl_penalty_step_lag=1"),
        (f"{command} {TP} --rollout_importance_sampling_mode token_truncate", "kl_estimator=k3+"),
        (f"{command} {TP} --train_iters 1", "kl_fraction=0.5"),
    )
    fixed = load(reference)
    check = functools.partial(
        assert_as_float64, loss=float64.grpo, model=files.model(), coefs=[0.5] * 2, reference=lambda _: fixed
    )
    kls = check(exact, estimator="full", temperature=0.9)
    assert exact.column("kl/mean") == pytest.approx(list(map(statistics.fmean, kls)), rel=1e-4)
    check(piped, estimator="full", coefs=[5] * 2, reference=lagged)
    check(corrected, estimator="k3+", corrects=True)
    (step,) = share.steps
    assert sorted(each["has_reference"] for each in step) == [False, True]
    check(share, estimator="k3", steps=[[{**each, "weight": 2 * each["has_reference"]} for each in step]])


def test_grpo_with_the_kl_in_the_reward(launch, files):
    reference = files.model(drift=0.05)
    command = f"{GRPO} --ref_model {reference} --advantage_estimator rloo --beta 0.5"
    stock, steered, squared = launch(
        1, (command, None), (f"{command} --train_iters 3", "kl_target=1e-4"), (command, "kl_estimator=k2")
    )
    assert steered.column("loss")[0] == pytest.approx(stock.column("loss")[0], rel=1e-4, abs=1e-6)
    assert steered.column("grad_norm")[0] == pytest.approx(stock.column("grad_norm")[0], rel=1e-4)
    assert steered.column("kl/coef")[0] == 0.5 != steered.column("kl/coef")[1]
    for with_k1, with_k2 in zip(stock.steps[0], squared.steps[0], strict=True):
        pair = float64.samples(with_k1)
        models = load(files.model()), load(reference)
        gaps = [torch.sub(*(each.picked(each.distributions(model)) for model in models)) for each in pair]
        first, second = ((gap.square() / 2 - gap).sum().item() for gap in gaps)
        moved = with_k2["advantages"][0][0] - with_k1["advantages"][0][0]
        assert moved == pytest.approx(-0.5 * (first - second), rel=1e-3)


def test_context_parallelism_in_bf16(launch, files):
    other = files.model(drift=0.05)
    distilling = f"{GKD} {CP} {BF16} --teacher_model {other} --train_iters 1"
    runs = launch(
        2,
        (f"{SFT} {CP} {BF16} --train_iters 1", f"kl_coef=2,kl_ref_checkpoint={other}"),
        (distilling, "1"),
        (f"{GRPO} {CP} {BF16} --ref_model {other} --beta 5 --train_iters 1", "kl_estimator=full"),
    )
    fixed = load(other)
    losses = [
        functools.partial(float64.sft, coefs=[2], reference=lambda _: fixed),
        functools.partial(float64.gkd, teacher=fixed, beta=1),
        functools.partial(float64.grpo, coefs=[5], reference=lambda _: fixed, estimator="full"),
    ]
    for run, loss in zip(runs, losses, strict=True):
        model = load(files.model())
        loss([model], run.steps[0])[0].backward()
        norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
        assert run.column("grad_norm") == pytest.approx([norm], rel=0.03)


def test_refusals_reach_every_rank_before_any_step(launch, files):
    cases = {
        "can't act with --rlhf_type dpo": ("rlhf --rlhf_type dpo", "kl_coef=0.1"),
        "can't act with --task_type seq_cls": (f"{SFT} --task_type seq_cls --num_labels 2", "kl_coef=0.1"),
        "--enable_dft_loss weights it": (f"{SFT} --enable_dft_loss true", "kl_plain_loss=true"),
        "--loss_scale react weights it": (f"{SFT} --loss_scale react", "kl_plain_loss=true"),
        "the model has dropout": (f"{GRPO} {DROPOUT} {TP}", "kl_estimator=k3+"),
        "the student has 264 tokens": (f"{GKD} --teacher_model {files.model(drift=0.05)}", "kl_vocab_size=300"),
    }
    for message, by_rank in zip(cases, launch(2, *cases.values(), refused=True), strict=True):
        assert all(message in result["refusal"] for result in by_rank), by_rank


def _doctor():
    from megatron_kl.app import doctor

    return doctor._host("ms_swift")


def test_doctor_checks_every_patch_point(on_ranks):
    assert on_ranks(1, _doctor) == ["found, and its patch points fit (tested with 4.6.0)"]
