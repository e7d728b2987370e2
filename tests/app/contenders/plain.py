"""Contenders for any problem of `bench` on one rank: honest ones at several precisions, and subtly wrong ones."""

import torch

from megatron_kl.app.bench import formulas


def _scores(log_p, normalized, labels, *, estimator, jsd_beta=None, **given):
    scores = {"logprobs": log_p.gather(1, labels[:, None])[:, 0], "entropy": -(log_p.exp() * log_p).sum(1)}
    beta = {"forward": 0, "jsd": jsd_beta, "full": 1}.get(estimator)
    if "keep_ids" in given:
        sets = given["keep_ids"].split(given["keep_offsets"].diff().tolist())
        scores["logprobs"] = formulas.keep_set_logprobs(log_p, labels, sets)
    elif "ref_top_ids" in given:
        top = given["ref_top_ids"], given["ref_top_logprobs"]
        scores["kl"] = formulas.top_k_divergence(log_p, *top, beta=beta, rest=given["rest"])
    elif beta is not None:
        ref_logits = given["ref_logits"] if "ref_logits" in given else given["ref_hidden"] @ given["ref_weight"].T
        log_q = normalized(ref_logits)
        if 0 < beta < 1:  # the probabilities would underflow in fp16
            log_p, log_q = log_p.float(), log_q.float()
        scores["kl"] = formulas.divergence(log_p, log_q, beta=beta)
    return scores


def _contender(normalized=lambda x: x.float().log_softmax(1), *, hook=None, edit=None):
    """`hook` changes the gradient by the logits, and `edit` the results."""

    def function(*arguments, **keywords):
        *operands, labels = arguments
        logits = operands[0] if len(operands) == 1 else operands[0] @ operands[1].T
        if hook:
            is_label = torch.nn.functional.one_hot(labels, logits.shape[1]).bool()
            logits.register_hook(lambda grad: hook(grad, is_label))
        scores = _scores(normalized(logits), normalized, labels, **keywords)
        return edit(scores) if edit else scores

    return function


def _scaled_gradient(tensor, factor):
    return tensor + (factor - 1) * (tensor - tensor.detach())


def _with(name, change):
    return _contender(edit=lambda scores: {**scores, name: change(scores[name])})


def _at(index, tensor):
    return torch.arange(len(tensor)) == index


in_fp32 = _contender()
in_own_dtype = _contender(lambda x: x.log_softmax(1))
by_own_logsumexp = _contender(lambda x: x - x.logsumexp(1, keepdim=True))
in_bf16 = _contender(lambda x: x.bfloat16().log_softmax(1))

gradient_too_large = _contender(hook=lambda grad, _: 1.02 * grad)
wrong_off_the_label = _contender(hook=lambda grad, is_label: torch.where(is_label, grad, 0.96 * grad))
last_column_forgotten = _contender(hook=lambda grad, _: grad * ~_at(grad.shape[1] - 1, grad.T))
one_row_forgotten = _contender(hook=lambda grad, _: grad * ~_at(5, grad)[:, None])
gradient_where_masked = _contender(hook=lambda grad, _: grad + _at(len(grad) - 1, grad)[:, None].to(grad.dtype))
nan_gradient = _contender(hook=lambda grad, _: grad.masked_fill(_at(5, grad)[:, None], torch.nan))
kl_gradient_too_small = _with("kl", lambda kl: _scaled_gradient(kl, 0.97))
kl_too_large = _with("kl", lambda kl: kl + 0.05 * kl.detach())
logprobs_shifted = _with("logprobs", lambda logprobs: logprobs + 0.03)
nan_logprob = _with("logprobs", lambda logprobs: logprobs.masked_fill(_at(5, logprobs), torch.nan))
nan_where_masked = _with("logprobs", lambda logprobs: logprobs.masked_fill(_at(63, logprobs), torch.nan))
one_logprob_shifted = _with("logprobs", lambda logprobs: logprobs + 0.02 * _at(5, logprobs))
one_gradient_too_large = _with("logprobs", lambda logprobs: _scaled_gradient(logprobs, 1 + 0.2 * _at(5, logprobs)))
last_block_not_summed = _contender(lambda x: x.float() - x[:, :-256].float().logsumexp(1, keepdim=True))
column_of_logprobs = _with("logprobs", lambda logprobs: logprobs[:, None])
mean_kl = _with("kl", torch.mean)
no_kl = _with("kl", lambda kl: None)
detached_entropy = _with("entropy", torch.detach)


def last_label_missed(logits, labels, **keywords):
    return in_fp32(logits, labels.clamp(max=logits.shape[1] - 2), **keywords)


def weight_gradient_too_large(hidden, weight, labels, **keywords):
    weight.register_hook(lambda grad: 1.03 * grad)
    return in_fp32(hidden, weight, labels, **keywords)


def detached_weight(hidden, weight, labels, **keywords):
    return in_fp32(hidden, weight.detach(), labels, **keywords)
