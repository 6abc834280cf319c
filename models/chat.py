"""Stream a language model's reply to a message, choosing the likeliest token each time.

    python -m models.chat FOLDER "What is the capital of France?"

FOLDER has model.onnx and its tokenizer: see docs/language-models.md. It needs `tokenizers`.
"""

import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import click
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import onnx2gpu
from models.generation import Decoder


def settings(path: Path) -> Any:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def render(folder: Path, message: str) -> str:
    """A chat template is a program from the model's author, so it runs in a sandbox."""
    config, file = settings(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    source = file.read_text("utf-8") if file.exists() else config.get("chat_template")
    if not source:
        raise click.ClickException(f"{folder} has no chat template")
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return sandbox.from_string(source).render(
        {name: text for name, text in config.items() if name.endswith("_token")},
        messages=[{"role": "user", "content": message}],
        add_generation_prompt=True,
        strftime_now=lambda form: datetime.now().strftime(form),
    )


def reply(folder: Path, message: str, limit: int, precision: Any = None) -> Iterator[str]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(render(folder, message), add_special_tokens=False).ids
    genai = settings(folder / "genai_config.json").get("model", {})
    ends = np.ravel((genai or settings(folder / "generation_config.json")).get("eos_token_id", []))
    session = onnx2gpu.Session(folder / "model.onnx", precision=precision)
    decoder = Decoder(session, genai.get("decoder", {}).get("head_size"))
    cache, length = decoder.empty_cache(capacity=len(tokens) + limit), 0
    text = DecodeStream(skip_special_tokens=True)
    for _ in range(limit):
        logits, cache = decoder.step(np.array([tokens]), cache, length)
        length, tokens = length + len(tokens), [int(logits[0, -1].argmax())]
        if tokens[0] in ends:
            return
        yield text.step(tokenizer, tokens[0]) or ""  # A character may take several tokens.


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("message")
@click.option("--limit", default=256, show_default=True, help="The most tokens to write.")
@click.option("--precision", type=click.Choice(["fp32", "fp16"]))
def main(folder: Path, message: str, limit: int, precision: str | None) -> None:
    for piece in reply(folder, message, limit, precision):
        click.echo(piece, nl=False)
    click.echo()


if __name__ == "__main__":
    main()
