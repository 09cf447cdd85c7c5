"""The caller's handle on a generation request."""

from typing import Self

from llmrun.engine.generation import GenerationRequest
from llmrun.engine.outputs import Piece, Reply
from llmrun.engine.scheduler import Scheduler


class Stream:
    """An iterator over a reply's pieces. Closing it or dropping it aborts the request."""

    def __init__(self, request: GenerationRequest, scheduler: Scheduler) -> None:
        self._request, self._scheduler, self._consumed_count = request, scheduler, 0
        self.prompt_tokens = request.prompt_ids
        scheduler.submit(request)

    @property
    def reply(self) -> Reply:
        """Everything generated so far."""
        return self._request.build_reply()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        self._wait_for_piece()
        pieces = self._consume_pieces(1)
        if not pieces:
            raise StopIteration
        return pieces[0]

    def poll(self) -> list[Piece]:
        """Return the new pieces without running the model, for callers of `Model.advance`."""
        return self._consume_pieces(len(self._request.pieces))

    def finish(self) -> Reply:
        for _ in self:
            pass
        return self.reply

    def close(self) -> None:
        """Abort the request. Thread-safe."""
        self._request.done = True

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_for_piece(self) -> None:
        request = self._request
        try:
            self._scheduler.run_until(
                lambda: request.done or len(request.pieces) > self._consumed_count
            )
        except BaseException:
            self.close()
            raise

    def _consume_pieces(self, max_count: int) -> list[Piece]:
        pieces = self._request.pieces[self._consumed_count : self._consumed_count + max_count]
        self._consumed_count += len(pieces)
        if not pieces and self._request.error:
            raise self._request.error
        return pieces
