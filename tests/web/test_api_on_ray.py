"""A stream's way from a model's replica, through an agent and Serve's proxy, to the official SDK."""

import openai
import pytest

from tests.support import streaming
from tests.support.processes import wait_until
from tests.support.serving import command
from tests.web.test_openai import official


def test_pieces_come_as_they_are_written_until_the_client_leaves_or_the_replica_dies(tmp_path):
    with command(
        tmp_path, "serve", "--backbone_model", f"{streaming.__file__}:Halting", "--ray_address", "local"
    ) as client:

        def begun(marker):
            asked = [{"role": "user", "content": str(marker)}]
            stream = official(client).chat.completions.create(model="model", messages=asked, stream=True)
            assert [next(stream).choices[0].delta.content for _ in range(2)] == [None, "One"]
            return stream

        stream = begun(marker := tmp_path / "whole")
        marker.touch()
        assert [chunk.choices[0].delta.content for chunk in stream] == [" two", " three", None]

        begun(marker := tmp_path / "left").close()
        wait_until(marker.exists, 30)

        stream = begun(marker := tmp_path / "fatal")
        marker.mkdir()
        with pytest.raises(openai.APIError, match="died in the middle"):
            next(stream)
