"""Under torchrun: pretrain, save each rank's state to rankN.pt, then run `transfer` into out/.

Arguments: a prepared dataset, and a pretrained run.
"""

import sys
from pathlib import Path

import torch

import warplab
from warplab.data.dataset import Dataset
from warplab.experiments.jobs.factory import create_method
from warplab.experiments.jobs.pretrain import train
from warplab.training import distributed
from warplab.training.loop import TrainingContext

data_directory, run_directory = sys.argv[1:]
config = warplab.load_config(
    [
        *("tracking=false", "subset.images=13"),
        *("pretrain.method=decoupling", "pretrain.foundation=null", "pretrain.epochs=2"),
        *("transfer.mode=finetune", "transfer.epochs=2"),
    ]
)
device = torch.device("cpu")
distributed.init_process_group(device)
method = create_method(config, Dataset.open(Path(data_directory), config.subset))
initial_bank = method.bank.vectors.clone()
train(method, config, TrainingContext("pretrain", 0, device))
shared_tensors = [method.bank.vectors, method.pu_weights, *method.parameters()]
torch.save([initial_bank, *shared_tensors], f"rank{distributed.get_rank()}.pt")
warplab.transfer(run_directory, data_directory, "out", config)
