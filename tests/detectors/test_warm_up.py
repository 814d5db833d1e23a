import os
import subprocess
import sys

from figleaf.detectors import warm_up

PROBE = "from figleaf.media.kernels import is_cache_cold; print(is_cache_cold())"


def test_only_one_of_several_first_processes_finds_the_cache_cold(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", PROBE]
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in "ab"]
    outputs = [process.communicate()[0].strip() for process in processes]
    assert sorted(outputs) == [b"False", b"True"]


def test_the_two_stages_run_every_kernel_of_the_pipeline():
    program = f"""
import gc
import {warm_up.__name__} as warm_up
from benchmarks.wrappers import encode_image
from figleaf.pipeline import ModelSet, ModerationPipeline
from tests.media.images import create_texture

def count_signatures():
    kernels = [each for each in gc.get_objects() if type(each).__name__ == "CPUDispatcher"]
    return sum(len(each.signatures) for each in kernels if "figleaf" in each.__module__)

warm_up._run_view_kernels()
warm_up._run_skin_kernels()
signature_count = count_signatures()
photo = encode_image(create_texture(size=(640, 480)), quality=100, subsampling=0)
assert ModerationPipeline(ModelSet.load_bundled()).moderate(photo).verdict.findings
assert count_signatures() == signature_count > 20, (count_signatures(), signature_count)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_interrupted_compilation_is_repeated_and_a_complete_one_is_not(tmp_path):
    program = f"""
import pytest
import {warm_up.__name__} as warm_up
from unittest.mock import patch

warm_up.kernels.is_cache_cold = iter([True, False, False]).__next__
with patch.object(warm_up, "map_in_processes", side_effect=[KeyboardInterrupt, []]) as run_stages:
    pytest.raises(KeyboardInterrupt, warm_up.compile_kernels)
    warm_up.compile_kernels()
    warm_up.compile_kernels()
assert run_stages.call_count == 2
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
