"""Small OpenAPI specs, and the requests that their tools make. Nothing is sent."""

from email.parser import BytesParser
from email.policy import HTTP

from engine.core.calls import check_arguments
from engine.tools.openapi.listing import list_openapi
from engine.tools.openapi.request import build_request
from tests.support.listed import write_json

SERVER = "http://127.0.0.1:9"
FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
TEXT, NUMBER, BINARY = {"type": "string"}, {"type": "integer"}, {"type": "string", "format": "binary"}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def record(*required, **properties):
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def array(items):
    return {"type": "array", "items": items}


def spec_of(operation, schemas=None, path="/x", version="3.1.0"):
    return {
        "openapi": version,
        "info": {"title": "Yard", "version": "1"},
        "servers": [{"url": SERVER}],
        "paths": {path: {"post": {"operationId": "x", **operation}}},
        "components": {"schemas": schemas or {}},
    }


def spec_with(schema, schemas=None, media_type="application/json", version="3.1.0", **media):
    body = {"required": True, "content": {media_type: {"schema": schema, **media}}}
    return spec_of({"requestBody": body}, schemas, version=version)


class Offered:
    """The first tool of a spec."""

    def __init__(self, location):
        listing = list_openapi([str(location)])
        self.spec = listing.bindings[0].spec
        self.properties = self.spec.parameters["properties"]
        self.target = listing.build.args[0][listing.bindings[0].address]

    def takes(self, /, **arguments):
        return not check_arguments(self.spec, arguments)[1]

    def request(self, /, **arguments):
        arguments, problems = check_arguments(self.spec, arguments)
        assert not problems
        target = self.target
        return build_request(target.route, arguments, headers=target.headers, query=target.query, slashes=False)


def offer(folder, spec):
    return Offered(write_json(folder / "spec.json", spec))


def parts_of(request):
    """The name, file name, type and text of each part, as the standard library reads them."""
    head = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
    parts = BytesParser(policy=HTTP).parsebytes(head + request.content).iter_parts()
    return [
        (
            p.get_param("name", header="content-disposition"),
            p.get_filename(),
            p["content-type"],
            p.get_payload(decode=True),
        )
        for p in parts
    ]
