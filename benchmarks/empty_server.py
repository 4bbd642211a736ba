"""A FastAPI route that does nothing: the yardstick for small requests."""

import sys

import uvicorn
from fastapi import FastAPI

app = FastAPI()


@app.get("/readyz")
@app.post("/")
async def nothing() -> None:
    pass


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[sys.argv.index("--port") + 1]), log_level="warning")
