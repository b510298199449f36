"""llama_cpp_convert.py LLAMA_CPP DIR...: runs llama.cpp's converter, and writes DIR.peer.gguf or DIR.error.

One process converts all directories, because its imports take far longer than converting a tiny model.
"""

import json
import sys
import traceback
from pathlib import Path


def write_tiny_vocabulary(model):
    """The converter identifies real tokenizers by a checksum and rejects others. The tests use only token ids."""
    saved = json.loads((model.dir_model / "tokenizer.json").read_text())["model"]
    tokens = sorted(saved["vocab"], key=saved["vocab"].get)
    model.gguf_writer.add_tokenizer_model("gpt2")
    model.gguf_writer.add_tokenizer_pre("gpt-2")
    model.gguf_writer.add_token_list(tokens)
    model.gguf_writer.add_token_merges([" ".join(pair) for pair in saved["merges"]])
    model.gguf_writer.add_token_type_count(model.hparams.get("type_vocab_size", 1))


def main(source, *directories):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    for directory in map(Path, directories):
        try:
            architecture = get_model_architecture(ModelBase.load_hparams(directory, False), ModelType.TEXT)
            converter = get_model_class(architecture)
            converter.set_vocab = write_tiny_vocabulary
            converter.no_mtp = True
            converter._is_tokenizer_xlmroberta = lambda _: False
            converter(directory, gguf.LlamaFileType.ALL_F32, Path(f"{directory}.peer.gguf"), eager=True).write()
        except Exception:
            Path(f"{directory}.error").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
