"""A torch stream that splits itself, in a module that its workers can import quickly."""

import torch


class SplitStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(range(worker.id, 40, worker.num_workers))
