    launches = {}  # one for each kernel, however many layers share it
    for source in sources:
        for tokens in BUCKETS:
            for options, tensors, outputs in source(tokens):
                plan = plans.make(plans.Recipe(options, tuple(tensors), outputs), list(tensors.values()))
                if hasattr(plan, "kernel_key"):
                    launches[plan.kernel_key(tensors)] = (plan, tensors)
    if launches:
        from fused_moe.launch import compile_all  # imports Triton

        compile_all(list(launches.values()))
