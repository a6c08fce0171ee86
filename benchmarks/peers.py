"""What people do without dynshape."""

import numpy as np
import onnxruntime as ort


def session(model, provider, sizes=None, entries=()):
    """Dynamic, or static at `sizes`. A plugin provider must have been registered."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    for name, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    if sizes:  # Or idle sessions would fight for the cores, and flatter dynshape.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    for entry in entries:
        options.add_session_config_entry(*entry)
    if not plugin(provider):
        settings = {"device_type": "CPU"} if provider.startswith("OpenVINO") else {}
        return ort.InferenceSession(model, options, [(provider, settings)])
    options.add_provider_for_devices(plugin(provider)[:1], {})
    return ort.InferenceSession(model, options)


def plugin(provider):
    devices = [each for each in ort.get_ep_devices() if each.ep_name == provider]
    return [each for each in devices if "library_path" in each.ep_metadata]


def power_of_two(size, maximum):
    return min(1 << (size - 1).bit_length(), maximum)


class ByHand:
    """np.pad, a static session for each padded shape, and a slice. It repairs nothing.

    `bucket` maps a dim's name and size to its padded size. With `keep`, only that many sessions
    stay loaded.
    """

    def __init__(self, model, provider, bucket, keep=None, entries=()):
        self.model, self.provider, self.bucket, self.keep = model, provider, bucket, keep
        self.entries = entries
        probe = session(model, "CPUExecutionProvider")
        self.inputs = {each.name: each.shape for each in probe.get_inputs()}
        self.outputs = [each.shape for each in probe.get_outputs()]
        self.sessions, self.seen = {}, set()

    def sizes(self, feeds):
        real = {}
        for name, dims in self.inputs.items():
            real.update(
                (d, n) for d, n in zip(dims, feeds[name].shape, strict=True) if type(d) is str
            )
        return real, {dim: self.bucket(dim, size) for dim, size in real.items()}

    def load(self, padded):
        if (key := tuple(padded.values())) not in self.sessions:
            if len(self.sessions) == self.keep:
                self.sessions.clear()
            self.sessions[key] = session(self.model, self.provider, padded, self.entries)
            self.seen.add(key)
        return self.sessions[key]

    def run(self, names, feeds):
        real, padded = self.sizes(feeds)
        grown = {
            name: np.pad(feeds[name], [(0, padded[d] - real[d] if d in real else 0) for d in dims])
            for name, dims in self.inputs.items()
        }
        results = self.load(padded).run(names, grown)
        return [
            result[tuple(slice(real.get(dim)) for dim in dims)]
            for result, dims in zip(results, self.outputs, strict=True)
        ]
