"""The two ways to run the generators that `ratelimitly_core.steps` describes.

A cancellation or an interrupt closes the generator, which cleans up without waiting. The loops have
functions of their own, because CPython 3.13 and 3.14 can leave a loop's jump outside its `try`.
"""

from inspect import isawaitable
from typing import TypeVar

from ratelimitly_core.steps import Steps

_Result = TypeVar("_Result")


def run(steps: Steps[_Result]) -> _Result:
    try:
        return _follow(steps)
    finally:
        steps.close()


async def run_async(steps: Steps[_Result]) -> _Result:
    try:
        return await _follow_async(steps)
    finally:
        steps.close()


def _follow(steps: Steps[_Result]) -> _Result:
    try:
        step = next(steps)
        while True:
            try:
                value = step()
            except Exception as error:
                step = steps.throw(error)
            else:
                step = steps.send(value)
    except StopIteration as end:
        result: _Result = end.value
        return result


async def _follow_async(steps: Steps[_Result]) -> _Result:
    try:
        step = next(steps)
        while True:
            try:
                value = step()
                if isawaitable(value):
                    value = await value
            except Exception as error:
                step = steps.throw(error)
            else:
                step = steps.send(value)
    except StopIteration as end:
        result: _Result = end.value
        return result
