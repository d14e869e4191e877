// A request to the lab. A failure of any kind comes back as { error }.

export async function ask(path, request) {
  try {
    const response = await fetch(path, request);
    if (response.headers.get("content-disposition"))
      return { file: await response.blob(), headers: response.headers };
    if (response.headers.get("content-type") === "application/json") return await response.json();
    return { error: "The lab failed on this request. Its terminal says why." };
  } catch {
    return { error: "The lab has stopped. Run `isocost lab` again, and reload this page." };
  }
}
