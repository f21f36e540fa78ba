"""Train the screen model. After an interruption, the same command resumes."""

import argparse
import logging
from pathlib import Path

import torch

from training.common.corpus import read_corpus
from training.screen import packaging
from training.screen.config import RecipeConfig
from training.screen.data.slices import sample_slices
from training.screen.stages import Recipe


def run_recipe(recipe: Recipe, version: str) -> Path:
    """Run each stage whose output file is missing, and return the model's directory."""
    recipe.work_directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    stages = {
        "base_encoder": recipe.extend_base_model,
        "windows": recipe.generate_windows,
        "encoder_windows": recipe.select_encoder_windows,
        "ngrams": recipe.train_ngrams,
        "encoder": recipe.train_encoder,
    }
    for name, run_stage in stages.items():
        if not (recipe.work_directory / f"{name}.safetensors").exists():
            run_stage()
    training_rows, validation_rows = read_corpus(recipe.data_directory)
    model_directory = recipe.work_directory / "model"
    packaging.write_uncalibrated_model(recipe, training_rows, version, model_directory)
    packaging.add_thresholds(model_directory, sample_slices(validation_rows))
    packaging.add_reference_data(model_directory, training_rows, validation_rows)
    return model_directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m training.screen", description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds train/, replies_train/ and the research sets")
    parser.add_argument("base_directory", type=Path, help="the format 2 model to continue from")
    parser.add_argument("--work-directory", type=Path, default=Path("training/work"))
    parser.add_argument("--version", default="candidate", help="the model_version of the model's verdicts")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("training").setLevel(logging.INFO)
    directories = arguments.data_directory, arguments.base_directory, arguments.work_directory
    print(run_recipe(Recipe(*directories, RecipeConfig()), arguments.version))
