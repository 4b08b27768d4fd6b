"""An object store in memory, whose every request passes through a hook that may pause, fail or crash its caller."""

from fsspec import AbstractFileSystem


class Disk(AbstractFileSystem):
    """`request(kind, path, act)` must call `act` to make the request happen. One `files` dict is one store."""

    protocol = "sim"
    cachable = False

    def __init__(self, files, request=lambda kind, path, act: act(), **options):
        super().__init__()
        self.files, self.request = files, request

    def cat_file(self, path, start=None, end=None, **options):
        return self.request("read", path, lambda: self._content(path)[start:end])

    def info(self, path, **options):
        return self.request("read", path, lambda: self._describe(self._strip_protocol(path)))

    def ls(self, path, detail=True, **options):
        def act():
            prefix = f"{self._strip_protocol(path)}/"
            names = {prefix + name[len(prefix) :].partition("/")[0] for name in self.files if name.startswith(prefix)}
            return [self._describe(name) if detail else name for name in sorted(names)]

        return self.request("read", path, act)

    def pipe_file(self, path, value, mode="overwrite", **options):
        def act():
            if mode == "create" and path in self.files:
                raise FileExistsError(path)
            self.files[path] = bytes(value)

        self.request(mode, path, act)

    def cp_file(self, source, target, **options):
        self.request("copy", target, lambda: self.files.update({target: self._content(source)}))

    def rm_file(self, path):
        self.request("delete", path, lambda: self.files.pop(path, None))

    def _content(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def _describe(self, path):
        if path not in self.files and any(name.startswith(f"{path}/") for name in self.files):
            return {"name": path, "size": 0, "type": "directory"}
        return {"name": path, "size": len(self._content(path)), "type": "file"}
