"""Going on with replies that another server began: GenerateRequest.resume."""

from dataclasses import replace

from shardline.coordinator.front.grpc.messages import read_ids
from shardline.coordinator.front.served_model import Job
from shardline.errors import InvalidRequestError, UnavailableError
from shardline.v1 import inference_pb2 as pb


def resume_jobs(resume: pb.Resumption, jobs: list[Job], fingerprint: str | None, vocab: int) -> dict[int, Job]:
    """The unfinished jobs by index, each moved past the tokens that the client has. Slow for long replies."""
    if resume.system_fingerprint != fingerprint:
        raise UnavailableError("The reply was begun by another model, or under other flags. Send it again afresh.")
    indices = [reply.index for reply in resume.replies]
    if len(set(indices)) < len(indices) or max(indices, default=0) >= len(jobs):
        raise _invalid(f"must give each index once, from 0 to {len(jobs) - 1}")
    unfinished = dict(enumerate(jobs))
    for reply in resume.replies:
        if reply.finished:
            del unfinished[reply.index]
        else:
            unfinished[reply.index] = _replay(jobs[reply.index], reply, vocab)
    if not unfinished:
        raise _invalid("has no unfinished reply")
    first = min(unfinished)
    return unfinished | {first: replace(unfinished[first], is_first_of_prompt=True)}


def _replay(job: Job, reply: pb.ResumedReply, vocab: int) -> Job:
    """The detokenizer and the parser then hold back what the lost server's did, and repeat nothing."""
    tokens, sampling = read_ids("resume", reply.token_ids), job.sampling
    if len(tokens) >= sampling.max_tokens:
        raise _invalid(f"has an unfinished reply of {len(tokens)} tokens, but the most is {sampling.max_tokens}")
    if max(tokens, default=0) >= vocab:
        raise _invalid(f"holds token id {max(tokens)}; this model's ids run from 0 to {vocab - 1}")
    if not sampling.stop_token_ids.isdisjoint(tokens):
        raise _invalid("has an unfinished reply that holds a stop token")
    if detokenizer := job.detokenizer:
        texts = []
        for token_id in tokens:
            texts.append(detokenizer.push(token_id))
            if detokenizer.stopped:
                raise _invalid("has an unfinished reply that holds a stop string")
        if job.parser:
            job.parser.feed(texts)
    return replace(job, sampling=replace(sampling, seed=reply.seed, resumed_tokens=tokens, prompt_logprobs=None))


def _invalid(problem: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"'resume' {problem}. Send the first request again, with what its responses held.", "resume"
    )
