"""llama_cpp_mmproj.py LLAMA_CPP DIR...: runs llama.cpp's converter, and writes DIR.mmproj.gguf or DIR.error."""

import sys
import traceback
from pathlib import Path


def main(source, *directories):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    for directory in map(Path, directories):
        try:
            architecture = get_model_architecture(ModelBase.load_hparams(directory, False), ModelType.MMPROJ)
            converter = get_model_class(architecture, mmproj=True)
            converter(directory, gguf.LlamaFileType.ALL_F32, Path(f"{directory}.mmproj.gguf"), eager=True).write()
        except Exception:
            Path(f"{directory}.error").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
