"""A mock writer and a mock judge, which share one provider."""

import json
import re

from provider import MockAnswer

JUDGE_MODEL = "Referee"


def judge_table(banned="magic", **keys):
    """Return a `[judge]` table whose criteria make the mock judge fail the answers that contain `banned`."""
    return {"criteria": f"It must not say [{banned}].", "model": JUDGE_MODEL} | keys


def is_for_judge(request):
    return request.body["model"] == JUDGE_MODEL


def judged_text(request):
    return re.search(r"<answer>\n(.*)\n</answer>", request.prompt, re.S)[1]


def give_verdict(request):
    """Reply as a judge that applies the criteria of `judge_table`."""
    banned = re.search(r"must not say \[(.*?)\]", json.dumps(request.body))[1]
    passes = banned not in judged_text(request)
    return MockAnswer(json.dumps({"reason": f"No {banned}." if passes else f"It says {banned}.", "pass": passes}))


class WriterAndJudge:
    """A provider's script. Each answer says which take it is, and those in `boasts` end with the word "magic"."""

    def __init__(self, provider):
        provider.script = self
        self.boasts = set()
        self.judge = give_verdict
        # These are the texts that were written, and those that were sent to the judge.
        self.written = []
        self.judged = []

    def __call__(self, request):
        if is_for_judge(request):
            self.judged.append(judged_text(request))
            return self.judge(request)
        text = f"{request.prompt} #{request.occurrence}"
        self.written.append(f"{text} magic" if text in self.boasts else text)
        return MockAnswer(f"{text} magic" if text in self.boasts else text)

    @property
    def counts(self):
        return len(self.written), len(self.judged)
