"""SGLang's `/generate`."""

import time
import uuid

from aiohttp import web

from warmturn.wire.errors import ApiError
from warmturn.wire.requests import GenerateRequest, GenerateSampling, parse_fields, parse_request
from warmturn.worker.api.choices import Json
from warmturn.worker.api.handoff import account_for, own_host
from warmturn.worker.api.jobs import JobMaker, Output
from warmturn.worker.api.streaming import send_whole, stream_events
from warmturn.worker.generation import Delta, Ending, Generation
from warmturn.worker.service import Worker


class GenerateApi:
    def __init__(self, worker: Worker, jobs: JobMaker) -> None:
        self._worker = worker
        self._jobs = jobs

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/generate", self._generate)]

    async def _generate(self, http_request: web.Request) -> web.StreamResponse:
        request = parse_request(await http_request.read(), GenerateRequest)
        sampling = parse_fields(request.sampling_params, GenerateSampling)
        if request.text is not None and request.input_ids is None:
            prompt_ids = await self._jobs.prompts.of_text(request.text, add_special_tokens=True)
        elif request.input_ids is not None and request.text is None:
            prompt_ids = self._jobs.prompts.of_ids(request.input_ids, "input_ids")
        else:
            raise ApiError("Give either `text` or `input_ids`", param="text")
        output = Output(
            sampling=sampling,
            max_tokens=sampling.max_new_tokens,
            min_tokens=sampling.min_new_tokens,
            seed=sampling.sampling_seed,
        )
        job = await self._jobs.make(http_request, request, prompt_ids, output)
        with self._worker.generate(job) as generation:
            answer = _GenerateAnswer(self._worker, generation, request, own_host(http_request))
            if request.stream:
                return await stream_events(http_request, generation, lambda delta: [answer.body(delta)])
            return await send_whole(http_request, generation, answer.body)


class _GenerateAnswer:
    """Each event repeats everything so far, as SGLang's do."""

    def __init__(self, worker: Worker, generation: Generation, request: GenerateRequest, host: str) -> None:
        self._worker = worker
        self._generation = generation
        self._request = request
        self._host = host
        self._id = uuid.uuid4().hex
        self._arrived_unix = time.time()
        self._text = ""
        self._output_ids: list[int] = []

    def body(self, delta: Delta) -> Json:
        self._text += delta.text
        self._output_ids += [sampled.token_id for sampled in delta.tokens]
        meta: Json = {
            "id": self._id,
            "finish_reason": None,
            "prompt_tokens": len(self._generation.job.prompt_ids),
            "completion_tokens": len(self._output_ids),
        }
        body: Json = {"text": self._text, "output_ids": self._output_ids, "meta_info": meta}
        if ending := delta.ending:
            asked = self._request.kv_transfer_params
            account = account_for(self._worker, self._generation, ending.leg, asked, self._host)
            meta |= self._ending_meta(ending) | {"cached_tokens": account.cached_tokens}
            body |= account.fields
        return body

    def _ending_meta(self, ending: Ending) -> Json:
        leg = ending.leg
        entered_unix = self._arrived_unix + leg.admission_wait_s + leg.pull_s + leg.compute_wait_s
        detail = {"length": len(self._output_ids)} if ending.matched is None else {"matched": ending.matched}
        return {
            "finish_reason": {"type": ending.reason, **detail},
            "num_retractions": leg.preemptions,
            "e2e_latency": time.time() - self._arrived_unix,
            "forward_entry_time": entered_unix,
            "prefill_finished_time": entered_unix + leg.prefill_s,
        }
