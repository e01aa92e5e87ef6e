"""`toolgrove retriever prepare` and `train`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import Any

from pydantic import ValidationError

from engine.cli.retriever_flags import add_flag, add_ray_flags
from engine.cli.retriever_table import print_comparison
from engine.core.claims import claimed
from engine.core.errors import InputError, one_line
from engine.core.folder import Folder
from engine.core.mirror import placed
from engine.core.terminal import note
from engine.models.checkpoint import fingerprint
from engine.retrieval.recipe import Recipe
from engine.runs.store import refuse_if_temporary
from engine.toolbench.relevance import training_files


def add_commands(actions: Any) -> None:
    prepare = actions.add_parser("prepare", help="turn query files into ToolBench's training folder")
    add_flag(prepare, "query_file", many=True, metavar="FILE", help="queries with api_list and `relevant APIs`")
    add_flag(prepare, "index_file", many=True, metavar="FILE", help="the ids of the test queries")
    add_flag(prepare, "output_dir", metavar="FOLDER", help="where the files go")
    add_flag(prepare, "dataset_name", metavar="TEXT", help="accepted, and unused as in ToolBench")
    prepare.set_defaults(run=_prepare)

    train = actions.add_parser("train", help="fine-tune an encoder on Ray Train")
    for name, field in Recipe.model_fields.items():
        default = "" if field.is_required() or field.default is None else f" (default: {field.default})"
        add_flag(train, name, metavar="VALUE", help=f"{field.description}{default}")
    add_flag(train, "json", action="store_true", help="print the report as JSON")
    add_ray_flags(train)
    train.set_defaults(run=_train)


def _prepare(arguments: argparse.Namespace) -> int:
    for name in ("query_file", "index_file", "output_dir"):
        if not getattr(arguments, name):
            raise InputError(f"--{name} is needed")
    files, counts = training_files(arguments.query_file, arguments.index_file)
    with claimed(folder := Folder(arguments.output_dir)):
        for name, text in files.items():
            folder.write(name, text.encode())
    if counts["unlisted"]:
        note(f"{counts['unlisted']} relevant API(s) are missing from their query's api_list, and give no pair")
    print(json.dumps(counts))
    return 0


def _train(arguments: argparse.Namespace) -> int:
    from engine.retrieval.examples import read_data

    given = {name: value for name in Recipe.model_fields if (value := getattr(arguments, name)) is not None}
    try:
        recipe = Recipe.model_validate(given)
    except ValidationError as error:
        raise InputError(f"--{one_line(error)}") from None
    data = read_data(recipe, note)
    recipe = recipe.model_copy(update={"model_name": placed(recipe.model_name)})
    fingerprint(recipe.model_name)
    output = Folder(recipe.output_path)
    # Saving a model imports DeepSpeed where that is installed, which logs to stdout.
    with claimed(output), _empty_folder(recipe.output_path).writing() as folder, redirect_stdout(sys.stderr):
        if arguments.local:
            from engine.retrieval.training import Training, Worker

            report = Training(recipe, data, Worker(), note).run(folder)
        else:
            from engine.distributed.retriever_training import train_on_ray

            report = train_on_ray(recipe, data, folder, arguments.ray_address, note)
    assert report
    start, *trained = (epoch["validation_ndcg@5"] for epoch in report["epochs"])
    if max(trained) <= start:
        note("no epoch beat the starting model on the validation queries")
    if arguments.json:
        print(json.dumps(report))
    else:
        print_comparison(f"{output.name} holds epoch {report['best_epoch']}; cosine alone", report["subsets"])
    return 0


def _empty_folder(location: str) -> Folder:
    folder = Folder(location)
    refuse_if_temporary("--output_path", folder)
    if folder.entries():
        raise InputError(f"{folder.name}: the folder is not empty; choose another --output_path")
    return folder
