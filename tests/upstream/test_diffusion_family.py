"""score_sde, and a repository that is built on its network."""

import math
import re
import struct

import numpy as np


def test_score_sde(checkout):
    """main.py reads its data through TensorFlow, so this drives the repository's network, loss and sampler."""
    output = checkout("score_sde_pytorch", ("ml_collections", "scipy")).execute("""
        import losses, sampling, sde_lib, torch
        from configs.ve import cifar10_ncsnpp_continuous
        from models import ema, ncsnpp, utils
        config = cifar10_ncsnpp_continuous.get_config()
        config.model.nf, config.model.num_res_blocks = 32, 1
        model, sde = utils.create_model(config), sde_lib.VESDE(N=3)
        average = ema.ExponentialMovingAverage(model.parameters(), 0.9)
        state = dict(model=model, optimizer=losses.get_optimizer(config, model.parameters()), ema=average, step=0)
        step = losses.get_step_fn(sde, True, losses.optimization_manager(config), likelihood_weighting=False)
        values = [step(state, torch.rand(2, 3, 32, 32, device=config.device)).item() for _ in range(2)]
        images, _ = sampling.get_sampling_fn(config, sde, (2, 3, 32, 32), lambda x: x, 1e-5)(model)
        print("steps", state["step"], "finite", bool(images.isfinite().all() and torch.tensor(values).isfinite().all()))
    """)
    assert "steps 2 finite True" in output


def test_denoising_diffusion_gan(checkout):
    repository = checkout("denoising-diffusion-gan", ("lmdb", "scipy"))
    folder = repository.root / "data/StackedMNIST/raw"
    folder.mkdir(parents=True)
    digits = np.random.RandomState(0).randint(0, 256, (64, 28, 28), np.uint8)
    for part in ("train", "t10k"):
        (folder / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 64, 28, 28) + digits.tobytes())
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 64) + bytes(64))
    repository.cache_fid_inception()
    repository.run("train_ddgan.py --help")
    repository.needs_gpu()
    network = "--dataset stackmnist --exp tiny --num_channels_dae 32 --batch_size 32 --ch_mult 1 2"
    train = f"train_ddgan.py {network} --use_ema --save_content --save_content_every 1 --save_ckpt_every 1"
    repository.run(f"{train} --num_epoch 1")
    repository.run(f"{train} --num_epoch 2 --resume")
    repository.run(f"test_ddgan.py {network} --epoch_id 2")
    repository.assert_picture("samples_stackmnist.jpg")
    for name in ("real", "generated"):
        repository.images(name, 32)
    output = repository.run("pytorch_fid/fid_score.py real generated")
    assert math.isfinite(float(re.search(r"FID: +(\S+)", output).group(1)))


FAKE_CIFAR = """
    from torchvision import datasets
    datasets.CIFAR10 = lambda transform, **_: datasets.FakeData(64, (3, 32, 32), transform=transform)
"""


def test_cld_sgm_trains_resumes_and_samples_without_tensorflow(checkout):
    repository = checkout("CLD-SGM", ("configargparse", "lmdb", "sklearn", "tensorboard", "tfrecord", "torchdiffeq"))
    train_resume_and_sample(repository)


def train_resume_and_sample(repository):
    repository.needs_gpu()
    command = "main.py -cc configs/default_cifar10.txt -sc configs/specific_cifar10.txt --root . --workdir run"
    command += " --n_channels 32 --n_resblocks 1 --training_batch_size 8 --testing_batch_size 8 --sampling_batch_size 4"
    command += " --sampling_method sscs --n_discrete_steps 4 --snapshot_freq 3"
    local = {"NCCL_SOCKET_IFNAME": "lo"}
    output = repository.run(f"{command} --mode train --n_train_iters 4", FAKE_CIFAR, **local)
    assert "Traceback" not in output, output[-2500:]  # Its workers' errors do not reach its exit status.
    repository.assert_picture("run_seed_0/samples/iter_3/sample.png")
    output = repository.run(f"{command} --mode continue --cont_nbr 1 --n_train_iters 7", FAKE_CIFAR, **local)
    assert "Traceback" not in output, output[-2500:]
    repository.assert_picture("run_seed_0/samples/iter_6/sample.png")
