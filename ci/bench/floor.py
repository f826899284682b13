"""The least that any Python plugin must do each second: query eight GPUs, and send one message."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator


def query() -> None:
    import pynvml

    pynvml.nvmlInit()
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(8)]
    while True:
        for handle in handles:
            pynvml.nvmlDeviceGetUtilizationRates(handle)
            pynvml.nvmlDeviceGetEncoderUtilization(handle)
            pynvml.nvmlDeviceGetDecoderUtilization(handle)
            pynvml.nvmlDeviceGetFieldValues(handle, (7, 9, 11, 230, 144, 145, 31, 4))
            pynvml.nvmlDeviceGetMemoryInfo(handle)
            pynvml.nvmlDeviceGetBAR1MemoryInfo(handle)
            pynvml.nvmlDeviceGetPowerUsage(handle)
            pynvml.nvmlDeviceGetTemperatureV(handle, 0)
        time.sleep(1)


async def send(address: str, message: bytes) -> None:
    import grpc

    async def stats(*_: object) -> AsyncIterator[bytes]:
        while True:
            yield message
            await asyncio.sleep(1)

    method: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_stream_rpc_method_handler(stats)
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("floor", {"Stats": method})]
    )
    server.add_insecure_port(address)
    await server.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    if sys.argv[1] == "nvml":
        query()
    else:
        asyncio.run(send(sys.argv[2], bytes.fromhex(sys.argv[3])))
