"""N-gram speculative decoding (prompt lookup): drafts the tokens that followed an earlier match of the suffix."""

from puna.engine.request import GenerationRequest
from puna.engine.spec_decode.interface import DraftPlan, Drafts

_MAX_MATCH_LENGTH = 16
# Match lengths are grouped into buckets, each with its own learned acceptance rate.
_BUCKET_BY_MATCH_LENGTH = (0, 0, 1, 2, 3, 3, 4, 4, 5, 5, 5, 5, 5, 5, 5, 5, 6)
_PRIOR_ACCEPTANCE_RATES = (0.15, 0.33, 0.48, 0.6, 0.68, 0.84, 0.93)
# A rate is a running mean. The prior counts as `_PRIOR_WEIGHT` samples, and the cap makes old samples decay.
_PRIOR_WEIGHT = 6
_MAX_SAMPLE_WEIGHT = 30
# When the output copies text with a small edit, the copy resumes nearby. Even a one-token match there is reliable.
_MIN_COPY_LENGTH = 8
_MAX_EDIT_LENGTH = 6


class NgramProposer:
    """A Proposer with one NgramMatcher for each request."""

    def __init__(self) -> None:
        self._matchers: dict[GenerationRequest, NgramMatcher] = {}

    def estimate_acceptance(self, request: GenerationRequest, max_length: int, min_probability: float) -> list[float]:
        matcher = self._matchers.get(request)
        if matcher is None:
            matcher = self._matchers[request] = NgramMatcher(request.tokens)
        # The matcher lacks only output tokens, so indices from the end suit both lists.
        for index in range(matcher.token_count - len(request.tokens), 0):
            matcher.append_token(request.tokens[index], is_sampled=request.output_is_sampled[index])
        return matcher.estimate_acceptance(max_length, min_probability)

    def estimate_token_seconds(self, request_count: int) -> float:
        return 0.0

    def propose_drafts(self, plan: DraftPlan) -> Drafts:
        lengths = plan.draft_lengths
        return {request: self._matchers[request].propose_tokens(length) for request, length in lengths.items()}

    def release_request(self, request: GenerationRequest) -> None:
        self._matchers.pop(request, None)

    def clear(self) -> None:
        self._matchers.clear()


class NgramMatcher:
    """Tracks the best earlier match of one sequence's suffix.

    Every prediction is scored, drafted or not, so acceptance rates are learned without running drafts.
    """

    def __init__(self, tokens: list[int]) -> None:
        # One character for each token, so that `str.rfind` does the search.
        self._text = "".join(map(chr, tokens))
        self._acceptance_rates = list(_PRIOR_ACCEPTANCE_RATES)
        self._weights = [_PRIOR_WEIGHT] * len(_PRIOR_ACCEPTANCE_RATES)
        self._continuation_index = 0  # of the token after the match
        self._match_length = 0
        self._copy_break_index = 0  # where the last long match ended
        self._resume_window = 0  # the number of further tokens within which that match may resume
        self._find_longest_match()

    @property
    def token_count(self) -> int:
        return len(self._text)

    def append_token(self, token: int, *, is_sampled: bool = True) -> None:
        """Advance the match by `token`. Only sampled tokens update the acceptance rates; forced ones do not."""
        character = chr(token)
        match_length = self._match_length
        is_predicted = match_length > 0 and self._text[self._continuation_index] == character
        if match_length and is_sampled:
            bucket = _BUCKET_BY_MATCH_LENGTH[match_length]
            weight = self._weights[bucket] = min(self._weights[bucket] + 1, _MAX_SAMPLE_WEIGHT)
            self._acceptance_rates[bucket] += (is_predicted - self._acceptance_rates[bucket]) / weight
        self._text += character
        if match_length >= _MIN_COPY_LENGTH and not is_predicted:
            self._copy_break_index = self._continuation_index
            self._resume_window = _MAX_EDIT_LENGTH
        if self._resume_window and self._resume_copy(character):
            return
        if is_predicted:
            self._continuation_index += 1
            self._match_length = min(match_length + 1, _MAX_MATCH_LENGTH)
        else:
            self._find_longest_match()

    def _resume_copy(self, character: str) -> bool:
        """Return whether `character` occurs just after `_copy_break_index`. If so, the match continues from there."""
        end = min(self._copy_break_index + _MAX_EDIT_LENGTH, len(self._text) - 1)
        index = self._text.find(character, self._copy_break_index, end)
        if index < 0:
            self._resume_window -= 1
            return False
        self._resume_window = 0
        self._continuation_index = index + 1
        self._match_length = _MIN_COPY_LENGTH
        return True

    def estimate_acceptance(self, max_length: int, min_probability: float) -> list[float]:
        """Return the cumulative acceptance probability of each draft position, as `Proposer` defines it."""
        if not self._match_length:
            return []
        probabilities: list[float] = []
        probability = 1.0
        for match_length in range(self._match_length, self._match_length + max_length):
            probability *= self._acceptance_rates[_BUCKET_BY_MATCH_LENGTH[min(match_length, _MAX_MATCH_LENGTH)]]
            if probability <= min_probability:
                break
            probabilities.append(probability)
        return probabilities

    def propose_tokens(self, count: int) -> list[int]:
        continuation = self._text[self._continuation_index : self._continuation_index + count]
        # A continuation that reaches the end of the text is periodic, so it is repeated.
        return [ord(continuation[index % len(continuation)]) for index in range(count)]

    def _find_longest_match(self) -> None:
        """Find the longest suffix that also occurs earlier, and its most recent occurrence."""
        text = self._text
        end = len(text) - 1
        self._match_length = 0
        for length in range(1, min(_MAX_MATCH_LENGTH, end) + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            end = start + length
            self._continuation_index = end
            self._match_length = length
