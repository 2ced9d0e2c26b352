import asyncio
import inspect


async def call(method, *arguments, **options):
    """Blocking methods go to a thread, since the server shares the test's loop."""
    if inspect.iscoroutinefunction(method):
        return await method(*arguments, **options)
    return await asyncio.to_thread(method, *arguments, **options)
