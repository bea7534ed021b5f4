"""The worker in which `tuner doctor` tries the smallest launches that could fail."""

from tuner.core.errors import TunerError
from tuner.worker.serve import Reply, serve


class FirstLaunch:
    def architectures(self, device: str) -> Reply:
        import torch

        return {"architectures": torch.cuda.get_arch_list() if device == "cuda" else []}

    def torch(self, device: str) -> Reply:
        import torch

        try:
            float(torch.ones(64, device=device).mul(2).sum())
        except Exception as error:  # torch puts the cause first, and advice on debugging after it
            raise TunerError(str(error).strip().partition("\n")[0]) from None
        return {}

    def triton(self, device: str) -> Reply:
        import torch

        from tuner import kernels

        ones = torch.ones(32, 32, dtype=torch.float16, device=device)
        config = {"block_m": 32, "block_n": 32, "block_k": 32}
        if not bool((kernels.linear(ones, ones, config=config) == 32).all()):
            raise TunerError("its result is wrong")
        return {}


if __name__ == "__main__":
    serve(FirstLaunch)
