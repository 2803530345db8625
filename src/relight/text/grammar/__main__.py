"""The checker's process. It reads lines of JSON: a `Vocabulary`, and then sources, each of which gets a `Verdict`."""

import signal
import sys
import threading

import llguidance
import msgspec

from relight.core.errors import brief
from relight.core.grammar import Vocabulary, compile_grammar, problem
from relight.text.grammar.checker import CPU_SECONDS, Verdict
from relight.text.grammar.source import Source, translate

STACK_BYTES = 2**20  # less than any thread of an engine has, so a grammar that compiles here overflows none there


def judge(line: bytes, tokens: llguidance.LLTokenizer, special_tokens: frozenset[str]) -> Verdict:
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends this process
    try:
        grammar = translate(msgspec.json.decode(line, type=Source), special_tokens)
        matcher = compile_grammar(tokens, grammar)
        matcher.compute_bitmask()
    except Exception as error:  # the converters have many kinds
        return Verdict(problem=brief(error)[:300])
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return Verdict(problem=why) if (why := problem(matcher)) else Verdict(grammar)


def serve() -> None:
    vocabulary = msgspec.json.decode(sys.stdin.buffer.readline(), type=Vocabulary)
    added = msgspec.json.decode(vocabulary.tokenizer).get("added_tokens", ())
    special_tokens, tokens, refusal = frozenset(each["content"] for each in added), None, Verdict()
    try:
        tokens = vocabulary.load()
    except ValueError as error:
        refusal = Verdict(problem=f"llguidance cannot read this model's tokenizer ({brief(error)})")
    for line in sys.stdin.buffer:
        verdict = judge(line, tokens, special_tokens) if tokens else refusal
        sys.stdout.buffer.write(msgspec.json.encode(verdict) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve).start()
