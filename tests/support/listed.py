import asyncio
import json
import pickle
from contextlib import aclosing


def using(listing, work, max_bytes=1 << 20):
    """Run `work(call)` against the source as a worker builds it. `call(name, **arguments)` gives (code, reply)."""
    listing = pickle.loads(pickle.dumps(listing))
    bindings = {binding.spec.name: binding for binding in listing.bindings}

    async def run():
        async with aclosing(listing.build(max_bytes=max_bytes)) as source:

            async def call(name, /, timeout=20, **arguments):
                result = await source.call(
                    bindings[name].address, arguments, timeout, reads=bindings[name].spec.effect == "read"
                )
                reply = json.loads(result.text)
                return result.code, reply["error"] or reply["response"]

            return await work(call)

    return asyncio.run(run())


def call_once(listing, name, /, **arguments):
    return using(listing, lambda call: call(name, **arguments))


def specs(listing):
    return {binding.spec.name: binding.spec for binding in listing.bindings}


def write_json(path, value):
    path.write_text(json.dumps(value))
    return str(path)
