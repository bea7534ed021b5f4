from db.conftest import server

__all__ = ["server"]
