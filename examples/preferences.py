"""Prepare chats in JSON Lines for preference training (DPO) and for GRPO.

Each line has a `prompt`, a `chosen` and a `rejected` list of messages, and an `answer`.
Without a file, a few made-up sums are used.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

import jax_dataloader as jdl


def preference_pairs(chats: Any, tokenizer: Any) -> jdl.DataLoader:
    """Both answers of a pair as inputs and targets, with only the answers learnt."""

    def encode(row: dict[str, Any]) -> dict[str, Any]:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)
        return {
            side: {
                "input_ids": tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"],
                "prompt_length": len(prompt["input_ids"]),
            }
            for side in ("chosen", "rejected")
        }

    answer = jdl.CausalLMCollate(
        tokenizer.pad_token_id, buckets=[128], mask_prompt=True, append_eos=False
    )
    collate = jdl.FieldCollate({"chosen": answer, "rejected": answer})
    return jdl.DataLoader(chats.map(encode), batch_size=8, shuffle=True, collate_fn=collate)


def grpo_prompts(chats: Any, tokenizer: Any) -> jdl.DataLoader:
    """Each prompt eight times in a row, padded on the left for generation, with its answer."""

    def encode(prompt: list[dict[str, str]]) -> list[int]:
        return tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]

    prompts = chats.select_columns("prompt", "answer").map(encode, field="prompt")
    groups = prompts.flat_map(lambda row: [row] * 8, together=True)
    collate = jdl.PadCollate(tokenizer.pad_token_id, shapes={"prompt": (64,)}, side="left")
    return jdl.DataLoader(groups, batch_size=64, shuffle=True, collate_fn=collate)


def write_sums(path: Path) -> None:
    def said(role: str, text: object) -> list[dict[str, str]]:
        return [{"role": role, "content": str(text)}]

    with path.open("w", encoding="utf-8") as file:
        for n in range(32):
            answers = {
                "chosen": said("assistant", 2 * n),
                "rejected": said("assistant", "No idea."),
            }
            row = {"prompt": said("user", f"What is {n} + {n}?"), **answers, "answer": str(2 * n)}
            print(json.dumps(row), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a file, folder or glob")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as folder:
        write_sums(Path(folder, "sums.jsonl"))
        chats = jdl.FileDataset(args.path or folder)

        _, targets = next(preference_pairs(chats, tokenizer))["rejected"]
        print("Learnt of a rejected answer:", repr(tokenizer.decode(targets[0][targets[0] >= 0])))
        batch = next(grpo_prompts(chats, tokenizer))
        print("Prompts:", batch["prompt"].shape, "in groups with the answers", batch["answer"][::8])


if __name__ == "__main__":
    main()
