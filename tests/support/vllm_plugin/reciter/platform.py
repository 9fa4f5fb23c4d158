from vllm.platforms.cpu import CpuPlatform


class Reciting(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        parallel = config.parallel_config
        parallel.worker_cls, parallel.distributed_executor_backend = "reciter.worker.Reciter", "uni"
        config.scheduler_config.async_scheduling = config.cache_config.enable_prefix_caching = False

    import_kernels = update_block_size_for_backend = classmethod(lambda *_: None)
