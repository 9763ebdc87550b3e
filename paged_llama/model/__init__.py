"""From a model's name to its config, tokenizer and weights. run.py calls these files in turn.

hub.py, downloads.py   find the model's folder, downloading it if necessary
folder.py              the files in that folder
config/                the model's sizes and settings
tokenizer/             text to tokens and back
workload.py            prompts to tokenized requests
checkpoint.py          read the weights from their files
weights.py             arrange the weights as the `Model` that the scripts run
loader.py              load the model and warm it up
compiled.py            torch.compile, for --compile
"""

from paged_llama.model.weights import Attend, Copy, Layer, Model, build_model, rope_frequencies

__all__ = ["Attend", "Copy", "Layer", "Model", "build_model", "rope_frequencies"]
