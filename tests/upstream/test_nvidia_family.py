"""stylegan3, stylegan2-ada-pytorch and the repositories that are built on them."""

import json
import math
import pickle
import re
import shutil

import pytest

from tests.helpers import LEAVE_GLOO, TORCHRUN

NEEDS = ("click", "psutil", "requests", "scipy", "tqdm")
SNAPSHOT = "runs/*/network-snapshot*.pkl"
TRAIN = "train.py --outdir=runs --data=data.zip --gpus=1 --kimg=1 --workers=2 --nobench=1"
SMALL_STYLEGAN3 = "--batch=64 --gamma=1 --cbase=1024 --cmax=32"

# The repository's FID, on 256 images instead of 50,000, registered in the way that it provides for.
SHORT_FID = """
    from metrics import frechet_inception_distance, metric_main
    @metric_main.register_metric
    def fid256(opts):
        return {"fid256": frechet_inception_distance.compute_fid(opts, max_real=None, num_gen=256)}
"""


def make_data(repository, size=32):
    repository.images("images", size)
    repository.run("dataset_tool.py --source=images --dest=data.zip")
    repository.cache_for_nvidia()
    repository.needs_gpu()


def train_and_resume(repository, options):
    repository.run(f"{TRAIN} --metrics=none {options}")
    first = repository.latest(SNAPSHOT)
    repository.run(f"{TRAIN} --metrics=none {options} --resume={first}")
    assert repository.latest(SNAPSHOT) != first
    return repository.latest(SNAPSHOT)


def measure_fid(repository, snapshot):
    output = repository.run(f"calc_metrics.py --network={snapshot} --metrics=fid256 --data=data.zip", SHORT_FID)
    assert math.isfinite(float(re.search(r'"fid256": ([^}]+)}', output).group(1)))


def generate(repository, script, snapshot):
    repository.run(f"{script} --network={snapshot} --seeds=1,2 --outdir=generated")
    repository.assert_picture("generated/*.png")


def project(repository, snapshot):
    options = "--target=images/00000000.png --num-steps=3 --save-video=0 --outdir=projected"
    repository.run(f"projector.py --network={snapshot} {options}")
    repository.assert_picture("projected/proj.png")


@pytest.mark.parametrize(
    ("name", "configuration"),
    [("stylegan3", "stylegan3-t"), ("stylegan3", "stylegan3-r"), ("stylegan3-fun", "stylegan2")],
)
def test_stylegan3(checkout, name, configuration):
    repository = checkout(name, NEEDS)
    make_data(repository)
    snapshot = train_and_resume(repository, f"--cfg={configuration} {SMALL_STYLEGAN3}")
    generate(repository, "gen_images.py", snapshot)
    measure_fid(repository, snapshot)


@pytest.mark.parametrize("configuration", ["stylegan2", "stylegan3-t", "stylegan3-r"])
def test_accelerated_training_resumes_from_and_to_other_snapshots(checkout, configuration):
    repository = checkout("stylegan3", NEEDS)
    make_data(repository)
    command, resume = f"{TRAIN} --metrics=none --cfg={configuration} {SMALL_STYLEGAN3}", ""
    for switch in "010":
        output = repository.run(f"{command} {resume}", FUSEDOPS_ACCELERATE_TRAINING=switch, FUSEDOPS_LOG="1")
        assert bool(re.search(r"DiscriminatorBlock.forward of .* is fused", output)) == (switch == "1")
        assert b"fusedops" not in (repository.root / repository.latest(SNAPSHOT)).read_bytes()
        resume = f"--resume={repository.latest(SNAPSHOT)}"


@pytest.mark.parametrize("keeps_tf32", [0, 1], ids=["without TF32", "with TF32"])
@pytest.mark.parametrize("configuration", ["stylegan2", "stylegan3-t"])
def test_stylegan3_passes_its_checks_through_a_snapshot(checkout, configuration, keeps_tf32):
    repository = checkout("stylegan3", NEEDS)
    make_data(repository, 128)  # Its first layers are then in float32.
    command = f"{TRAIN} --metrics=none --cfg={configuration} --batch=32 --gamma=1 --cbase=4096 --cmax=64"
    log = repository.run(command, FUSEDOPS_LOG="1", FUSEDOPS_KEEP_TF32=keeps_tf32)
    for method in ("SynthesisNetwork", "Discriminator", "AugmentPipe"):
        assert re.search(rf"{method}.forward of \S+ has a CUDA graph that agrees with it", log)
    assert repository.latest(SNAPSHOT).name == "network-snapshot-000001.pkl"


def test_stylegan3_trains_through_a_snapshot_and_its_own_fid(checkout):
    repository = checkout("stylegan3", NEEDS)
    make_data(repository, 8)
    repository.run(f"{TRAIN} --cfg=stylegan2 {SMALL_STYLEGAN3} --map-depth=2 --metrics=fid50k_full")
    lines = (repository.root / repository.latest("runs/*/metric-fid50k_full.jsonl")).read_text().splitlines()
    results = [json.loads(line) for line in lines]
    assert [result["snapshot_pkl"] for result in results] == [f"network-snapshot-00000{kimg}.pkl" for kimg in (0, 1)]
    assert all(0 < result["results"]["fid50k_full"] < math.inf for result in results)
    assert b"fusedops" not in (repository.root / repository.latest(SNAPSHOT)).read_bytes()


@pytest.mark.parametrize(
    "name",
    ["stylegan2-ada-pytorch", "Diffusion-GAN/diffusion-stylegan2", "data-efficient-gans/DiffAugment-stylegan2-pytorch"],
)
def test_ada(checkout, name):
    repository = checkout(name, (*NEEDS, "imageio"))
    make_data(repository)
    snapshot = train_and_resume(repository, "--batch=64")
    generate(repository, "generate.py", snapshot)
    project(repository, snapshot)
    measure_fid(repository, snapshot)


def test_diffusion_insgen(checkout):
    repository = checkout("Diffusion-GAN/diffusion-insgen", NEEDS)
    make_data(repository)
    repository.run(f"{TRAIN} --metrics=none --batch=32 --rqs=64 --fqs=64")
    generate(repository, "generate.py", repository.latest(SNAPSHOT))


RANDOM_EFFICIENTNET = """
    import timm
    create = timm.create_model
    timm.create_model = lambda name, pretrained: create(name)
"""


def test_diffusion_projected_gan(checkout):
    repository = checkout("Diffusion-GAN/diffusion-projected-gan", (*NEEDS, "dill", "timm"))
    make_data(repository, 256)
    repository.run(f"{TRAIN} --metrics=none --cfg=fastgan_lite --batch=64", RANDOM_EFFICIENTNET)
    generate(repository, "gen_images.py", repository.latest(SNAPSHOT))


def test_r3gan(checkout):
    repository = checkout("R3GAN", NEEDS)
    make_data(repository)
    snapshot = train_and_resume(repository, "--preset=CIFAR10 --batch=256 --aug=1")
    generate(repository, "gen_images.py", snapshot)
    measure_fid(repository, snapshot)


def test_eg3d(checkout):
    repository = checkout("eg3d/eg3d", (*NEEDS, "mrcfile"))
    repository.images("images", 128)
    camera = [1, 0, 0, 0, 0, -1, 0, 0, 0, 0, -1, 2.7, 0, 0, 0, 1, 4.26, 0, 0.5, 0, 4.26, 0.5, 0, 0, 1]
    labels = [[file.name, camera] for file in (repository.root / "images").iterdir()]
    (repository.root / "images/dataset.json").write_text(json.dumps({"labels": labels}))
    repository.run("dataset_tool.py --source=images --dest=data.zip")
    repository.cache_for_nvidia()
    repository.needs_gpu()
    options = "--cfg=ffhq --batch=32 --gamma=1 --cbase=2048 --cmax=32 --neural_rendering_resolution_initial=16"
    snapshot = train_and_resume(repository, options)
    generate(repository, "gen_samples.py", snapshot)
    measure_fid(repository, snapshot)


def write_generator(checkout, target, resolution):
    """A pickle with random weights, written by stylegan3's code."""
    checkout("stylegan3").execute(f"""
        import pickle
        from training.networks_stylegan2 import Discriminator, Generator
        G = Generator(512, 0, 512, {resolution}, 3, channel_max=32).eval().requires_grad_(False)
        with open({str(target)!r}, "wb") as file:
            pickle.dump(dict(G=G, D=Discriminator(0, {resolution}, 3, channel_max=32), G_ema=G), file)
    """)


def test_draggan(checkout):
    repository = checkout("DragGAN", (*NEEDS, "matplotlib"))
    write_generator(checkout, repository.root / "stylegan2.pkl", 256)
    repository.needs_gpu()
    # Its gen_images.py casts the network to float64, which its own code then refuses. Its two front ends need a window
    # or a browser, and this is what they call for each drag.
    repository.execute("""
        import dnnlib
        from viz.renderer import Renderer
        renderer, result = Renderer(disable_timing=True), dnnlib.EasyDict()
        renderer.init_network(result, "stylegan2.pkl")
        for _ in range(3):
            renderer._render_drag_impl(result, [[100, 100]], [[120, 130]], is_drag=True, to_pil=True)
        assert (renderer.w != renderer.w0).any()
        result.image.save("dragged.png")
    """)
    repository.assert_picture("dragged.png")


def test_stylegan_human(checkout):
    repository = checkout("StyleGAN-Human", NEEDS)
    write_generator(checkout, repository.root / "human.pkl", 64)
    repository.needs_gpu()
    generate(repository, "generate.py", "human.pkl")


def test_studiogan(checkout):
    repository = checkout("PyTorch-StudioGAN", ("h5py", "kornia", "seaborn", "sklearn", "timm", "wandb", "yaml"))
    for label in ("a", "bb"):
        repository.images(f"data/train/{label}", 32)
    shutil.copytree(repository.root / "data/train", repository.root / "data/valid")
    settings = (repository.root / "src/configs/CIFAR10/StyleGAN2-ADA.yaml").read_text()
    settings = settings.replace('"CIFAR10"', '"Tiny"').replace("num_classes: 10", "num_classes: 2")
    settings = settings.replace("d_reg_interval: 16", "d_reg_interval: 2")  # It logs R1, and so must have computed it.
    repository.cache_fid_inception()
    repository.run("src/main.py --help")
    repository.needs_gpu()
    command = "src/main.py -t -cfg tiny.yaml -data data -save out -metrics fid --print_freq 4 --save_freq 8"
    for steps in (8, 16):
        (repository.root / "tiny.yaml").write_text(settings.replace("total_steps: 1000000", f"total_steps: {steps}"))
        resume = f"-ckpt {repository.latest('out/checkpoints/*')}" if steps > 8 else ""
        assert "FID score" in repository.run(f"{command} --num_workers 2 {resume}")
        repository.latest(f"out/checkpoints/*/model=G-current-weights-step={steps}.pth")
    repository.assert_picture("out/figures/*/*.png")


@pytest.mark.parametrize("order", ["torch_utils, torchvision", "torchvision, torch_utils"])
def test_importing_stylegan3_and_torchvision(checkout, order):
    repository = checkout("stylegan3", ("torchvision",))
    assert "<module 'torchvision.utils'" in repository.execute(f"import {order}; print(torchvision.utils)")


def test_ada_shares_its_noise_between_ranks(checkout):
    repository = checkout("stylegan2-ada-pytorch", NEEDS)
    (repository.root / "ranks.py").write_text(
        "import pickle, torch\n"
        "from training.networks import SynthesisLayer\n"
        "torch.distributed.init_process_group('gloo')\n"
        "torch.manual_seed(torch.distributed.get_rank())\n"
        "layer = SynthesisLayer(4, 4, w_dim=4, resolution=8)\n"
        "torch.nn.parallel.DistributedDataParallel(layer, broadcast_buffers=False)\n"
        "pickle.dump(layer.noise_const.tolist(), open(f'noise{torch.distributed.get_rank()}', 'wb'))\n" + LEAVE_GLOO
    )
    repository.run(" ".join([*TORCHRUN, "ranks.py"]))
    first, second = (pickle.loads((repository.root / f"noise{rank}").read_bytes()) for rank in (0, 1))
    assert first == second


def test_wandb_takes_a_batch_of_images(checkout):
    output = checkout("PyTorch-StudioGAN", ("wandb",)).execute("""
        import torch, wandb
        image = wandb.Image(torch.linspace(-1, 1, 96).reshape(2, 3, 4, 4)).image
        print(image.size, image.getextrema()[2][1])
    """)
    assert "(14, 8) 255" in output
