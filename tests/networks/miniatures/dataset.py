import io

from PIL import Image
from torch.utils import data


class MultiResolutionDataset(data.Dataset):
    def __init__(self, files, transform, resolution):
        self.env, self.transform, self.resolution = files, transform, resolution

    def __len__(self):
        return len(self.env[self.resolution])

    def __getitem__(self, index):
        return self.transform(Image.open(io.BytesIO(self.env[self.resolution][index])))
