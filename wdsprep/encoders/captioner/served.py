"""A model behind servers that speak OpenAI's chat protocol, such as those of vLLM and SGLang."""

import base64
import contextlib
import os
import threading
from collections.abc import Sequence
from typing import Any

import requests

from wdsprep.encoders.captioner import USUAL_KEY_VARIABLE, CaptionerSpec
from wdsprep.encoders.captioner.answers import Answer, Fault, Question, judged
from wdsprep.encoders.captioner.base import Captioner, Outage, temperature, trial_question
from wdsprep.encoders.captioner.servers import NoConnection, Server, Servers, Stalled
from wdsprep.errors import TransientError, Unreachable, UsageError
from wdsprep.storage.http.answers import Refused, fault_of
from wdsprep.storage.http.session import Session, SystemTrust, certificate_fault
from wdsprep.storage.retry import TooManyRequests, network_timeout, retrying
from wdsprep.text import counted, first_few

_CHAT = "/chat/completions"
_LONGEST_PAUSE = 120  # that a server may ask for
_ABOUT_THE_KEY = (401, 403)
_NO_SAMPLES_FAULT = (401, 402, 404, 405)  # one server of several may have lost the model, or have another key
_ROUNDS = 2  # of tries that must all fail, while the servers answer other requests, before a sample is given up


def _read_key(section: str, spec: CaptionerSpec) -> str:
    """No error quotes the key, nor the variable's name, in whose place the key may have been written."""
    key = os.environ.get(spec.key_env, "").strip()
    if not key and spec.key_env != USUAL_KEY_VARIABLE:
        raise UsageError(f"the environment variable that {section}.key_env names is not set; put the key into it")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"the key for {section} has a line break or another odd character in it; copy it again")
    return key


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    if not isinstance(content, str | None):
        raise TypeError("its content is no text")
    return content or ""


def _answer_in(body: Any) -> Answer:
    choice = body["choices"][0]
    message, ending = choice["message"], choice.get("finish_reason")
    if ending in ("abort", "error"):
        raise TransientError("the server gave the request up")
    if ending == "content_filter" or message.get("refusal"):
        return Answer(fault=Fault.REFUSED, detail="the server's content filter")
    return judged(_text_of(message.get("content")), is_cut_off=ending == "length")


class ServedCaptioner(Captioner):
    def __init__(self, section: str, spec: CaptionerSpec) -> None:
        if not spec.url:
            raise UsageError(
                f"a server runs {section}, and a dataset never stores where; name it with --set {section}.url=URL"
            )
        self._section, self._spec, self._key = section, spec, _read_key(section, spec)
        urls = list(dict.fromkeys(url.rstrip("/").removesuffix(_CHAT) for url in spec.url))
        self._servers, self._threads = Servers(urls, spec.requests, spec.timeout), threading.local()
        self.at_once, self.description = spec.requests * len(urls), counted(len(urls), "server")

    def _body(self, question: Question, attempt: int) -> dict[str, Any]:
        spec = self._spec
        urls = (f"data:image/jpeg;base64,{base64.b64encode(picture).decode()}" for picture in question.pictures)
        pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        system = [{"role": "system", "content": spec.system}] if spec.system else []
        body = {
            "model": spec.model,
            "messages": [*system, {"role": "user", "content": [*pictures, {"type": "text", "text": question.prompt}]}],
            "max_tokens": spec.max_tokens,
            "temperature": temperature(spec, attempt),
        }
        if body["temperature"]:
            body["seed"] = question.seed + attempt
        return {name: value for name, value in (body | spec.options).items() if value is not None}

    def _request(self, method: str, url: str, body: dict[str, Any] | None = None) -> requests.Response:
        """It follows no redirect, so neither the key nor a picture goes anywhere but to the user's own URL."""
        if not hasattr(self._threads, "session"):
            self._threads.session = Session(SystemTrust())
            self._threads.session.auth = self._with_key
        timeouts = network_timeout(), self._spec.timeout if body else network_timeout()
        try:
            return self._threads.session.request(method, url, json=body, timeout=timeouts, allow_redirects=False)
        except requests.ReadTimeout:
            raise Stalled(f"it has not answered within {self._section}.timeout ({timeouts[1]:g} s)") from None
        except requests.RequestException as error:
            raise NoConnection(certificate_fault(error) or "it takes no connection, or cuts it") from None

    def _with_key(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _fault(self, response: requests.Response) -> Unreachable:
        """With the server's own words, unless they are about the key, of which they may quote a part."""
        fault, words = fault_of(response), " ".join(response.text.split())
        if words and response.status_code not in _ABOUT_THE_KEY:
            fault.args = (f"{fault}: {(words.replace(self._key, '...') if self._key else words)[:300]}",)
        return fault

    def _post(self, server: Server, body: dict[str, Any]) -> Answer:
        """Raises TransientError or Refused."""
        response = self._request("POST", server.url + _CHAT, body)
        if response.status_code != 200:
            raise self._fault(response)
        try:
            return _answer_in(response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TransientError("its answer is not one of OpenAI's chat protocol") from None

    def _models_of(self, server: Server) -> list[str]:
        with contextlib.suppress(Unreachable, ValueError, LookupError, TypeError):
            return [str(model["id"]) for model in self._request("GET", f"{server.url}/models").json()["data"]]
        return []

    def _advice(self, server: Server, fault: Unreachable) -> str:
        if isinstance(fault, NoConnection | Stalled):
            return f"Start it and wait until it is ready, or correct {self._section}.url"
        if isinstance(fault, Refused) and fault.status in _ABOUT_THE_KEY:
            variable = USUAL_KEY_VARIABLE if self._spec.key_env == USUAL_KEY_VARIABLE else "that `key_env` names"
            return f"Put {'the right' if self._key else 'its'} key into the environment variable {variable}"
        models = self._models_of(server)
        if models and self._spec.model not in models:
            return f"It serves {first_few(models)}, so name one of those as the model"
        if not models and not server.url.endswith("/v1"):
            return "Most servers' URLs end in /v1"
        return "Its model must take pictures, and have room for them, the prompt and `max_tokens`"

    def _check_one(self, server: Server, body: dict[str, Any]) -> None:
        """A server that is busy gets all its tries. One that is not there is reported within seconds."""
        try:
            retrying(lambda: self._post(server, body), tries=2, longest_pause=_LONGEST_PAUSE)
        except TransientError as fault:
            if isinstance(fault, NoConnection | Stalled) and not self._models_of(server):
                raise
            retrying(lambda: self._post(server, body), longest_pause=_LONGEST_PAUSE)

    def check(self) -> None:
        """Raises UsageError unless every server answers a question about a picture."""
        body = self._body(trial_question(self._spec), 0)
        for server in self._servers.all:
            try:
                self._check_one(server, body)
            except Unreachable as fault:
                raise UsageError(
                    f"{server.url} does not caption with {self._spec.model}: {fault}. {self._advice(server, fault)}"
                ) from None

    def _ask(self, body: dict[str, Any]) -> Answer:
        """Tries again, and elsewhere if it can. Raises TransientError or Refused, which then name the server."""
        last: Server | None = None

        def attempt() -> Answer:
            nonlocal last
            with self._servers.one(avoided=last) as last:
                return self._post(last, body)

        try:
            return retrying(attempt, longest_pause=_LONGEST_PAUSE)
        except (TransientError, Refused) as fault:
            fault.args = (f"{last and last.url}: {fault}",)
            raise

    def _stop_for(self, fault: Unreachable) -> Outage:
        self._servers.close(str(fault))
        return Outage(str(fault))

    def _prove_sound(self) -> None:
        """Raises Outage if not even the plainest question gets an answer."""
        try:
            self._ask(self._body(trial_question(self._spec), 0))
        except (TransientError, Refused) as fault:
            raise self._stop_for(fault) from None

    def answer(self, questions: Sequence[Question], attempt: int) -> list[Answer]:
        (question,), rounds = questions, 0
        body = self._body(question, attempt)
        while True:
            try:
                return [self._ask(body)]
            except (TransientError, Refused) as fault:
                if isinstance(fault, Refused) and fault.status in _NO_SAMPLES_FAULT:
                    raise self._stop_for(fault) from None
                self._prove_sound()
                rounds += not isinstance(fault, TooManyRequests)
                if rounds == _ROUNDS:
                    return [Answer(fault=Fault.REFUSED, detail=str(fault))]

    def close(self) -> None:
        self._servers.close("the job is ending")
