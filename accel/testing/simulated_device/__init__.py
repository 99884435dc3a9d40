"""A simulated accelerator, `sim`, with which faults that need a device show on a machine that has only CPUs.

Importing this package installs it:

    accel check-accelerator torch_fsdp --include-package accel.testing.simulated_device --device sim

From then on `sim` is the process's accelerator, so `device: 'auto'` takes it too. It can't be uninstalled: in a test
suite, import it only in subprocesses. There are 8 devices, or as many as ACCEL_SIMULATED_DEVICES says.

Its tensors are torch's PrivateUse1 tensors over main memory, and each operation runs the CPU's kernel. As on a GPU:

- an operation that mixes `sim` tensors with CPU tensors (other than scalars and indices) raises, and so does `numpy()`;
- random operations draw from the device's own generator, not from the CPU's;
- the backward pass runs on the device's autograd thread;
- its own communication backend, `simccl`, refuses CPU tensors;
- Gloo takes its tensors in collectives, but not in `send` and `recv`;
- using a tensor whose storage has been freed raises.

`counting_reads` tells where the host would have waited for a real device.

It can't show anything about streams (all work is done when its call returns, so no wait can be missing), NCCL, speed,
device memory, a GPU's own kernels and rounding, sparse tensors or torch.compile. Nor a wrong device index: every index
means the same memory, and tensors report `sim:0`. Autocast knows only the common operations.
"""

from accel.common.config.registrable import import_in_workers
from accel.testing.simulated_device import communication, operations, runtime
from accel.testing.simulated_device.runtime import NAME, counting_reads

__all__ = ["NAME", "counting_reads"]

runtime.install()
operations.install()
communication.install()
import_in_workers(__name__)
