// Fetch a console page and return the element with this id, or null if signed out or offline.
export async function fetchElement(address, id) {
  const html = await fetch(address).then((response) => response.text(), () => "");
  return new DOMParser().parseFromString(html, "text/html").getElementById(id);
}
