"""A pipeline's denoising loop, of up to a thousand calls of its model, is shortened too."""

LOOPS = {"diffusers.pipelines.*.pipeline_*:__call__": None}
