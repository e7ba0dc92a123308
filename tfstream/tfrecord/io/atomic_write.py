from tfstream.atomic import PendingFile

__all__ = ["PendingFile"]
